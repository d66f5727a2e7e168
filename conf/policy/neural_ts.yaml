# A network's prediction, plus Gaussian noise of a size that its gradient sets.
defaults:
  - network: perceptron
  - _self_

_target_: torchbandits.policies.neural.NeuralTS
scale: 0.03   # ν
penalty: 1.0  # λ
draws: 1
