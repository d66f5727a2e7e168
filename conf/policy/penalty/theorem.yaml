# α_t of the anytime confidence sequence, times `scale`.
_target_: torchbandits.policies.selection.TheoremPenalty
scale: 1.0
delta: 0.1
