_target_: torchbandits.policies.Uniform
