_target_: torchbandits.policies.Greedy
