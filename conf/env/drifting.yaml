_target_: torchbandits.environments.Drifting
dim: 2
arms: 20
norm: 3.0
period: 4000  # rounds for one full turn of θ*
