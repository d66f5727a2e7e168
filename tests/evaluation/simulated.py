"""Logs whose truth is known. Arm 0 pays where x > 0, arm 1 elsewhere, and arm 2 never much."""

import numpy as np
import pandas as pd

CHANCES = np.array([0.6, 0.3, 0.1])
BEST_VALUE = 0.7


def logged(rows, seed=0, informative=True):
    random = np.random.default_rng(seed)
    x, other = random.normal(size=(2, rows))
    arm = random.choice(3, rows, p=CHANCES)
    rate = np.where(arm == (x <= 0), BEST_VALUE, 0.2) if informative else 0.3
    reward = (random.random(rows) < rate).astype(int)
    return pd.DataFrame(
        {"x": x, "other": other, "arm": arm, "reward": reward, "propensity": CHANCES[arm]}
    )
