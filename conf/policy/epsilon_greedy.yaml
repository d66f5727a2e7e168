# The arm that a network predicts to be best, and sometimes a uniform one.
defaults:
  - network: perceptron
  - _self_

_target_: torchbandits.policies.neural.EpsilonGreedy
epsilon: 0.05  # the chance of a uniform arm is epsilon·t^(−power)
power: 0.0
