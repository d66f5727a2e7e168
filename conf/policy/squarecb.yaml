# The further an arm is predicted below the best, the less often it is played.
defaults:
  - network: perceptron
  - _self_

_target_: torchbandits.policies.neural.SquareCB
rate: 10.0  # γ_t = rate·√(arms·t)
