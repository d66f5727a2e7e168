# @package _global_
# What late rewards cost: mistakes on the digits against the delay. See regret_by_delay.png.
defaults:
  - override /env: digits

horizon: 1000
runs: 3

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      delay: 0,10,30,100,300
      policy: stacking,alexp,evidence
