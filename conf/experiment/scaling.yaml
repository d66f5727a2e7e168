# @package _global_
# Regret against the number of maps, M = 56, 165, 680, 2,600 and 10,660. See scaling.png.
env:
  terms: 3
runs: 30

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      env.degree: 7,10,16,25,40
      policy: oracle,alexp,evidence,naive
