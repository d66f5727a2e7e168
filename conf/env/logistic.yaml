_target_: torchbandits.environments.Logistic
dim: 2
arms: 20
norm: 5.0  # the length of θ*; policies are told norm + 1
arm_set: fixed  # fixed, changing or ball
