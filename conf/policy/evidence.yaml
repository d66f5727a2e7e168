# Weights from each agent's predictive likelihood.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.selection.Evidence
rule: draw          # or mixture, or information
noise: auto         # known or unknown
discount: 1.0       # below 1, old evidence fades
negligible: 1.0e-4  # agents below this share of the top weight do not score arms
agents: null  # a list of AgentKind, for other agents than one on each map
