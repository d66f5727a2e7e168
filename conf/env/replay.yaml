# Play a policy against a log. Regret is the log's top reward less the reward won.
_target_: torchbandits.environments.Replay
path: ???               # a table; the logs of Bandit and of Vowpal Wabbit need no other key
arm: arm                # columns, by name or by position from 0
reward: reward
propensity: propensity  # or a number, or estimated
text: null
context: null           # a list; null takes the other columns, but for ids and leaks
ignore: []
categories: []          # columns of numbers that are codes
available: null         # a column of JSON lists: the arms that were on offer
reward_is_cost: null    # true if less of `reward` is better
slot: null              # in a log of slates, the column of each row's position
slate: null             # the column that names its slate
propensity_kind: null   # conditional on the slots above, or marginal
last_rows: null
expired_reward: null  # in a Bandit's log or store, the reward of decisions that got none
floor: null             # above the least propensity, it gives more rounds and a bias
shuffle: true           # false plays the rows in the order of their decisions
header: null
separator: null
decimal: null  # null tells a point from a comma by the numbers
thousands: null
encoding: utf-8
skip_rows: 0
sheet: null  # of a workbook that has several
