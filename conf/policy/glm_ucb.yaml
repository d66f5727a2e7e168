# GLM-UCB: the maximum-likelihood estimate, and a bonus that grows with κ.
_target_: torchbandits.policies.logistic.GLMUCB
norm_bound: null  # S ≥ ‖θ*‖; null takes the environment's
delta: 0.05
scale: 1.0  # of the published radius
