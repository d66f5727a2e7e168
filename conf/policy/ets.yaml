# Explore, then select.
defaults:
  - estimator: auto
  - exploration: ucb
  - _self_

_target_: torchbandits.policies.selection.ExploreThenSelect
explore: null
penalty: null
