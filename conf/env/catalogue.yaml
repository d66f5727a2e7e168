# Slates of items that come and go, with a taste that is bilinear in the user and the item. It takes
# your `features`. See docs/slates.md.
_target_: torchbandits.environments.Catalogue
items: 200
dim: 4           # of a user, and of an item
slate: 5
base: -3.0       # the logit of a click on a usual item
strength: 1.0    # the deviation of the taste, in logits
decay: 0.5       # slot k is seen with chance k^-decay
turnover: 0.002  # each item's chance, in each round, of giving way to a new one
