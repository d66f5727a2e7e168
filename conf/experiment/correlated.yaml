# @package _global_
# Regret where maps share most polynomials: 165 maps of 8 terms. See regret.png.
env:
  terms: 8
runs: 100

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy: oracle,alexp,evidence,naive,etc,ets,corral
