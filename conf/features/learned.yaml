# The default maps, and a network that is trained on the rewards. features.auto=null leaves it alone.
# null takes the default that its comment gives.
auto: auto
learned:
  _target_: torchbandits.features.LearnedMap
  inputs: null  # what the network reads: the context, the name of a fixed map, or a _target_
  network:
    _target_: torchbandits.features.perceptron  # is called with the number of inputs
    _partial_: true
    width: null  # 64
    depth: null  # 2
  first_refresh: null  # 32
  growth: null         # 1.5
  epochs: 30
  min_steps: null      # 100
  max_steps: 1500
  batch_size: 128
  learning_rate: null  # 0.02, or 0.005 for a module with its own weights
  memory: 20000
