# @package _global_
# Regret against κ = 2 + 2·cosh ‖θ*‖, from 5 to 3,000, for the logistic policies. On the ball, the
# best arm is also the one with the flattest slope. See regret_by_kappa.png.
defaults:
  - override /env: logistic

env:
  arm_set: ball
horizon: 1000
runs: 20

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      env.norm: 1,2,4,6,8
      policy: ofu_ecolog,ts_ecolog,glm_ucb,log_ucb,ofulog_r,gloc,ol2m
