# @package _global_
# Regret against κ, the inverse of the logistic function's least slope, for the logistic policies.
# κ grows with ‖θ*‖, here from 5 to 4,800. See regret_by_kappa.png.
defaults:
  - override /env: logistic

horizon: 1000
runs: 20

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      env.norm: 1,3,5,7,9
      policy: ofu_ecolog,ts_ecolog,glm_ucb,log_ucb,ofulog_r,gloc,ol2m
