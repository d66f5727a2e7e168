# @package _global_
# ALEXP and evidence weights, between an agent that knows the true map and one that joins all maps.
runs: 50

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy: oracle,alexp,evidence,naive
