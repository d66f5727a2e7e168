"""Route prompts to a small model or to a large one, which may take 30% of the calls.

    python examples/budget_router.py [answers.csv]

The file has a column `prompt`, and then one each that says whether the small and the large model
were right. Without one, the prompts are made from templates, and only proofs need the large model.
"""

import random
import sys

import pandas as pd

from torchbandits import Bandit

COSTS, BUDGET = {"small": 0, "large": 1}, 0.3
TEMPLATES = {  # and the small model's chance of being right
    "Prove that there is no integer solution of x^2 = {}y^2 + 3.": 0.1,
    "What is the capital of the country with dialling code {}?": 0.9,
    "Write a greeting for a friend who turns {}.": 0.9,
    "Translate 'room {} is free' into French.": 0.9,
}


def answers() -> list[tuple[str, int, int]]:
    world = random.Random(0)
    if len(sys.argv) > 1:
        return list(pd.read_csv(sys.argv[1]).sample(frac=1, random_state=0).itertuples(index=False))
    return [
        (template.format(world.randint(2, 99)), world.random() < chance, world.random() < 0.95)
        for template, chance in world.choices(list(TEMPLATES.items()), k=250)
    ]


def main() -> None:
    bandit = Bandit(COSTS, costs=COSTS, budget=BUDGET)
    calls = []
    for prompt, small, large in answers():
        decision = bandit.choose(prompt)
        right = large if decision.arm == "large" else small
        bandit.learn(decision.id, right)
        calls.append([decision.arm == "large", right, (1 - BUDGET) * small + BUDGET * large])
    share, quality, blind = pd.DataFrame(calls).mean()
    print(f"the large model took {share:.1%} of the calls")
    print(f"quality: {quality:.3f}, where blind routing has {blind:.3f}")


if __name__ == "__main__":
    main()
