# Random Fourier features, random ReLU networks, and the inputs with an intercept.
random:
  _target_: torchbandits.features.random_maps
  width: 256
  scales: [0.25, 0.5, 1, 2, 4, 8]
  depths: [1, 2, 4]
  seed: ${seed}
