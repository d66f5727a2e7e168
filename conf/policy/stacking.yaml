# One prediction from all agents, for rewards that may move. Pick it on data.
_target_: torchbandits.policies.selection.Stacking
optimism: 1.0  # scales every bonus
budget: null   # the most rows that a kernel agent keeps for each arm; null takes fewer for more arms
