# Online Newton steps, turned into a confidence set.
_target_: torchbandits.policies.logistic.GLOC
norm_bound: null  # S ≥ ‖θ*‖; null takes the environment's
delta: 0.05
scale: 1.0  # of the published radius
