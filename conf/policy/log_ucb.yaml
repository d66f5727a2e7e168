# An ellipsoid around the maximum-likelihood estimate.
_target_: torchbandits.policies.logistic.LogUCB
form: ellipsoid  # or logucb1
norm_bound: null  # S ≥ ‖θ*‖; null takes the environment's
delta: 0.05
scale: 1.0  # of the published radius
