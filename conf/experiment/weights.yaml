# @package _global_
# The distribution q over 165 maps after 20 rounds. See weights.png.
env:
  terms: 3
horizon: 20
runs: 20

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy: alexp,evidence,corral
