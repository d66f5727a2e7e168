# A network's prediction, plus a bonus from its gradient.
defaults:
  - network: perceptron
  - _self_

_target_: torchbandits.policies.neural.NeuralUCB
scale: 0.1    # ν
penalty: 1.0  # λ
