# UCB on each run's true map.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.Oracle
