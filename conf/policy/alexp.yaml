# Exponential weights on the group lasso's reward estimates.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.selection.ALEXP
uniform_rate: null
learning_rate: null
penalty: null
refit_growth: null
