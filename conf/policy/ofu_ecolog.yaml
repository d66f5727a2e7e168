# Optimism over ECOLog's confidence set.
_target_: torchbandits.policies.logistic.ofu_ecolog
norm_bound: null  # S ≥ ‖θ*‖; null takes the environment's
delta: 0.05
radius: certified  # certified, paper or none
discount: 1.0  # below 1 forgets old rewards, and certifies nothing
map: null  # a map's name; null joins all maps
