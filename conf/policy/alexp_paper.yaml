# Algorithm 1 as printed, with the schedules for the paper's Legendre problems.
defaults:
  - alexp
  - override penalty: theorem
  - _self_

uniform_rate: {scale: 0.01, power: 0.25}
learning_rate: {scale: 10.0, power: 0.5}
penalty: {scale: 0.036}
refit_growth: 1.0
optimism: 0.0
rule: draw
credit: next
