# The default maps, and a network that is trained on the rewards. It needs policy=evidence.
auto: auto
learned:
  _target_: torchbandits.features.LearnedMap
  inputs: null  # the fixed map that the network reads; null is the linear one, or the first
  network:
    _target_: torchbandits.features.perceptron
    _partial_: true
    width: 128
    depth: 2
  first_refresh: 256
  growth: 1.3
  epochs: 30
  max_steps: 1500
  batch_size: 128
  learning_rate: 0.005
