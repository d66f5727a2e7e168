# ECOLog for simulated clicks, and ridge for the rest.
_target_: torchbandits.policies.default_estimator
_partial_: true
discount: 1.0
