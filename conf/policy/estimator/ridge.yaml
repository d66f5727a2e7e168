# null takes the default for the kind of problem.
_target_: torchbandits.policies.ridge
_partial_: true
prior_variance: null
noise: null
discount: 1.0
