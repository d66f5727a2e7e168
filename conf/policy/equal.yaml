# All agents under equal weights.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.selection.EqualWeights
agents: null  # a list of AgentKind, for other agents than one on each map
