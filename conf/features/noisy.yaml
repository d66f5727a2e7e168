# The random maps, and as many of pure noise: a selector should give those no weight.
defaults:
  - random

noise:
  _target_: torchbandits.features.noise_maps
  count: 10
  width: 256
  seed: ${seed}
