# Explore, then commit.
_target_: torchbandits.policies.selection.ExploreThenCommit
explore: null
penalty: null
