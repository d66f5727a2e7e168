# All agents under equal weights.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.selection.EqualWeights
