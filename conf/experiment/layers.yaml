# @package _global_
# Which layer, or which checkpoint, should I use? See q.png and weights.png for what the selectors
# come to trust, and maps_alone.png for how each would have done alone.
defaults:
  - override /env: held_out_digits
  - override /features: none

features:
  net:
    _target_: torchbandits.features.layer_maps
    network:  # anything that gives a module, an encoder, or a dict of checkpoints
      _target_: torchbandits.environments.digit_checkpoints
    layers: null  # a list of their names; null takes each block
horizon: 600
runs: 4
hindsight: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy: stacking,alexp,evidence
