# Selection among sets of Legendre polynomials, as in the ALEXP paper.
_target_: torchbandits.environments.Legendre
degree: 10
terms: 2          # polynomials in each map
grid: 500         # arms
noise: 0.01
reward: gaussian  # or bernoulli
scale: 1.0        # the length of θ*
true_terms: null  # above `terms`, no map is the true one
