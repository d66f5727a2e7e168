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
refit_growth: null   # refit the lasso when the history has grown by this factor
optimism: null       # in standard deviations; 0 trusts the lasso's estimates as they are
optimism_rule: null  # shortfall or joint
support_ridge: null  # estimate by a fit on the lasso's support, with this ridge penalty
discount: 1.0        # below 1, the credits and the lasso forget old rewards
rule: null           # draw an agent from q, or average the agents' scores
credit: null         # for each agent's next action, or for the round that was played
agents: null  # a list of AgentKind, for other agents than one on each map
