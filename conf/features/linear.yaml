# The inputs with an intercept.
linear:
  _target_: torchbandits.features.linear_maps
