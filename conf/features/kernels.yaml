# The inputs for linear and Gaussian kernels, and their ranks for a forest-like one.
# With policy=stacking these are the default maps of a table.
kernel:
  _target_: torchbandits.features.kernel_maps
  seed: ${seed}
