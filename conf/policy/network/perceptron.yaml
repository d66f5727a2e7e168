# @package policy
# The network of a neural baseline, and how it is trained.
map: null        # the map that it reads; null is the linear one, or the first
width: 100
depth: 1         # hidden layers; 0 is a linear model
encoding: heads  # on tables, an output for each arm; or disjoint, a first layer for each
learning_rate: 0.003
weight_decay: 1.0e-4
batch_size: 64
steps: 2         # of Adam, after every `train_every` rewards
train_every: 1
memory: 20000    # the last rewards that it is trained on
