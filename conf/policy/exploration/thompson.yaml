_target_: torchbandits.policies.Thompson
scale: null  # of the posterior's spread; null takes the default for the kind of problem
draws: 1
