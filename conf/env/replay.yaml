# Play a policy against a log. Regret is the log's top reward less the reward won.
_target_: torchbandits.environments.Replay
path: ???               # a delimited file or Parquet; a log that Bandit wrote needs no other key
arm: arm                # columns, by name or by position from 0
reward: reward
propensity: propensity
text: null
context: null           # a list; null takes the other columns, but for ids, times and leaks
ignore: []
categories: []          # columns of numbers that are codes
available: null         # a column of JSON lists: the arms that were on offer
last_rows: null
floor: null             # above the least propensity, it gives more rounds and a bias
header: null
separator: null
decimal: "."
thousands: null
encoding: utf-8
skip_rows: 0
