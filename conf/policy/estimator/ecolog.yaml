_target_: torchbandits.policies.logistic.ecolog
_partial_: true
norm_bound: null  # S ≥ ‖θ*‖; null takes the environment's
delta: 0.05
radius: certified  # certified, paper or none
discount: 1.0  # below 1 forgets old rewards, and certifies nothing
