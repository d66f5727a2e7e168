_target_: torchbandits.policies.UCB
bonus: null  # β; null takes the default for the kind of problem
