# Optimism over a level set of the likelihood.
_target_: torchbandits.policies.logistic.OFULogR
form: relaxed  # or ofuglb
norm_bound: null  # S ≥ ‖θ*‖; null takes the environment's
delta: 0.05
scale: 1.0  # of the published radius
