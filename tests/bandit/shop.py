"""A small shop: a user clicks on the items whose vectors point the way of the user's own."""

import numpy as np
import torch

from torchbandits import Bandit

RANDOM = np.random.default_rng(0)
ITEMS, USERS = RANDOM.normal(size=(300, 3)), RANDOM.normal(size=(200, 3))


def shop(items=ITEMS, **options):
    return Bandit(range(len(items)), arm_features=items, **options)


def serve_slates(bandit, users, size=3, items=ITEMS, **request):
    """The arms of each slate. Every slot is rewarded."""
    slates = []
    for user in users:
        slate = bandit.choose_slate(user, size, **request)
        for decision in slate:
            bandit.learn(decision.id, bool(items[decision.arm] @ user > 1))
        slates.append([decision.arm for decision in slate])
    return slates


def assert_same_policy(ours, theirs):
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict(), rtol=0, atol=0)
