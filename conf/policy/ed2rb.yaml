# Regret balancing: follows the agent whose estimated regret is least.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.selection.ED2RB
confidence: 1.0  # scales the bounds on each agent's mean reward
delta: 0.1
share: false     # true teaches every agent each reward, and not only the one followed
agents: null  # a list of AgentKind, for other agents than one on each map
