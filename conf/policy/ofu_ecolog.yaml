# Optimism over ECOLog's confidence set.
_target_: torchbandits.policies.logistic.ofu_ecolog
norm_bound: null  # S ≥ ‖θ*‖; null takes the environment's
delta: 0.05
radius: null  # certified, paper or none; null is certified with a norm bound, and else calibrated
memory: 64  # distinct arms whose samples are kept, to tighten the set with
discount: 1.0  # below 1 forgets old rewards, and certifies nothing
map: null  # a map's name; null joins all maps
