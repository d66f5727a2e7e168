# Explore uniformly, fit one group lasso, then always play its best arm.
defaults:
  - penalty: decay
  - _self_

_target_: torchbandits.policies.selection.ExploreThenCommit
explore: null  # uniform rounds; null takes a share of the horizon
