# α_t = scale·t^(−power); null takes the default for the kind of problem.
_target_: torchbandits.policies.selection.Decay
scale: null
power: null
