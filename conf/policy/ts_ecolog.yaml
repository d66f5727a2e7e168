# Thompson sampling from ECOLog's Gaussian.
_target_: torchbandits.policies.logistic.ts_ecolog
norm_bound: null  # S ≥ ‖θ*‖; null takes the environment's
scale: 1.0
draws: 1  # the pool that propensities are exact for
discount: 1.0  # below 1 forgets old rewards
map: null  # a map's name; null joins all maps
