# @package _global_
# Thompson sampling on the last layer of a network that is trained on the rewards.
defaults:
  - estimator@policy.estimator: auto
  - exploration@policy.exploration: thompson
  - _self_

policy:
  _target_: torchbandits.policies.SingleAgent
  map: learned

features:
  auto: null
  learned:  # features=learned lists its other keys
    _target_: torchbandits.features.LearnedMap
    first_refresh: null
    growth: null
