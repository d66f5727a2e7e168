# One agent.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.SingleAgent
map: null  # a map's name; null joins all maps
