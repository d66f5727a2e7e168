# Log-barrier mirror descent; only the agent followed learns.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.selection.Corral
rate: 1.0
agents: null  # a list of AgentKind, for other agents than one on each map
