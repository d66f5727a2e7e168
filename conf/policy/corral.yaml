# Log-barrier mirror descent over the agents. null takes the default for the kind of problem.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.selection.Corral
rate: null
share: null  # true teaches every agent each reward, and not only the one followed
agents: null  # a list of AgentKind, for other agents than one on each map
