# @package _global_
# How many of the 165 agents are ever followed. See visited.png.
env:
  terms: 3
runs: 50

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy: alexp,evidence,corral
