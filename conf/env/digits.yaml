# scikit-learn's handwritten digits: ten arms, and the right one pays 1.
_target_: torchbandits.environments.Digits
exclusive: false  # tell the policy that exactly one arm is right
shuffle: true  # false shows the rows in their own order
