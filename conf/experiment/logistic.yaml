# @package _global_
# Regret and the cost of a round for the logistic policies. See regret.png and cost.png.
defaults:
  - override /env: logistic

runs: 20

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy: ofu_ecolog,ts_ecolog,glm_ucb,log_ucb,ofulog_r,gloc,ol2m
