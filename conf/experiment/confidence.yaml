# @package _global_
# The lasso's confidence sequence around its true error. It is finite here, since the maps share no
# polynomial and the penalty is the theorem's. It narrows as long as the share of uniform play,
# γ = t^(−power), falls more slowly than 1/√t. See confidence.png.
defaults:
  - override /policy: alexp_paper

env:
  degree: 5
  terms: 1
  noise: 0.001
policy:
  penalty: {scale: 1.0}
  uniform_rate: {scale: 1.0}
horizon: 1000
runs: 50

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy.uniform_rate.power: 0,0.25,0.5
