# Explore uniformly, fit one group lasso, then run one agent on the maps in its support.
defaults:
  - estimator: auto
  - exploration: ucb
  - penalty: decay
  - _self_

_target_: torchbandits.policies.selection.ExploreThenSelect
explore: null  # uniform rounds; null takes a share of the horizon
