_target_: torchbandits.environments.RareClicks
dim: 5
arms: 50
intercept: -5.0  # the logit of a typical arm
