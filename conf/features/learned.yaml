# The default maps, and a network that is trained on the rewards. features.auto=null leaves it alone.
auto: auto
learned:
  _target_: torchbandits.features.LearnedMap
  inputs: null  # what the network reads: the context, the name of a fixed map, or a _target_
  network:
    _target_: torchbandits.features.perceptron  # is called with the number of inputs
    _partial_: true
    width: null  # 128
    depth: null  # 2
  first_refresh: 256
  growth: 1.3
  epochs: 30
  max_steps: 1500
  batch_size: 128
  learning_rate: 0.005
  memory: 20000
