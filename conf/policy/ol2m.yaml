# Online Newton steps, with a set around the iterate.
_target_: torchbandits.policies.logistic.OL2M
norm_bound: null  # S ≥ ‖θ*‖; null takes the environment's
delta: 0.05
scale: 1.0  # of the published radius
