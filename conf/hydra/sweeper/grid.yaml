# Every combination of the swept values. A key applies only to the jobs whose config has it.
defaults:
  - basic
  - _self_

_target_: hydra_plugins.torchbandits_grid.GridSweeper
