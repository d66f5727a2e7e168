# Exponential weights on the group lasso's reward estimates.
# null takes the default for the kind of problem; docs/policies.md lists them.
defaults:
  - estimator: auto
  - exploration: ucb
  - penalty: decay
  - _self_

_target_: torchbandits.policies.selection.ALEXP
uniform_rate:  # γ_t = scale·t^(−power)
  _target_: torchbandits.policies.selection.Decay
  scale: null
  power: null
learning_rate:  # η_t
  _target_: torchbandits.policies.selection.Decay
  scale: null
  power: null
refit_growth: null  # refit the lasso when the history has grown by this factor
optimism: null      # standard deviations added to the lasso's estimates
agents: null  # a list of AgentKind, for other agents than one on each map
