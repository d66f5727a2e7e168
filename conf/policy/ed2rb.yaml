# Regret balancing: follows the agent whose estimated regret is least.
# null takes the default for the kind of problem.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.selection.ED2RB
confidence: null  # scales the bounds on each agent's mean reward
delta: 0.1
share: null       # true teaches every agent each reward, and not only the one followed
agents: null  # a list of AgentKind, for other agents than one on each map
