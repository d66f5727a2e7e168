# @package _global_
# Selectors with a learned map, against the neural baselines at several settings each. Add
# env.function=quadratic,cosine,network for all three functions, or env=table and its keys.
defaults:
  - override /env: function
  - override /features: learned

hydra:
  mode: MULTIRUN
  sweeper:
    params:  # each key goes to the policies that have it
      policy: stacking,alexp,ed2rb,neural_ucb,neural_ts,neural_linear,squarecb,epsilon_greedy
      policy.scale: 0.03,0.15,0.75
      policy.exploration.scale: 0.05,0.15,0.5
      policy.rate: 10,100
      policy.epsilon: 0.003,0.03
      policy.share: true
      policy.confidence: 0.1,1.0
