# @package _global_
# Regret where maps share few polynomials: 55 maps of 2 terms. See regret.png.
env:
  terms: 2
runs: 100

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy: oracle,alexp,evidence,naive,etc,ets,corral
