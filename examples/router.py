"""Route customers' questions to teams, with rewards that come late and a restart in the middle.

    python examples/router.py [questions.csv]

The file has the columns `text` and `category`, as BANKING77 has. Without one, the questions are
made from templates.
"""

import itertools
import random
import sys
from collections import deque

import pandas as pd

from torchbandits import Bandit
from torchbandits.features import text_maps

DELAY = 10  # questions that pass before we hear whether a team could help
OPENINGS = ["", "Hello, ", "Please help: ", "Hi there, ", "Quick question: ", "Sorry, but "]
TROUBLES = {
    "lost card": ["my wallet was stolen", "I can't find my card", "I left my card in a taxi"],
    "transfers": [
        "the money I sent hasn't arrived",
        "how do I wire my rent?",
        "can I pay a friend?",
    ],
    "fees": ["why was I charged extra?", "what does a withdrawal cost?", "is the account free?"],
    "app login": ["I forgot my password", "I can't sign in", "my passcode is not accepted"],
}


def questions() -> list[tuple[str, str]]:
    if len(sys.argv) > 1:
        table = pd.read_csv(sys.argv[1])
        pairs = list(zip(table["text"], table["category"], strict=True))
    else:
        pairs = [
            (opening + trouble, team)
            for team, troubles in TROUBLES.items()
            for opening, trouble in itertools.product(OPENINGS, troubles)
        ]
    return random.Random(0).sample(pairs, min(len(pairs), 1000))


def serve(bandit: Bandit, asked: list[tuple[str, str]], waiting: deque[tuple[str, bool]]) -> float:
    """Returns the share of questions that reached the right team."""
    right = 0
    for text, team in asked:
        decision = bandit.choose(text)
        right += decision.arm == team
        waiting.append((decision.id, decision.arm == team))
        if len(waiting) > DELAY:
            bandit.learn(*waiting.popleft())
    return right / len(asked)


def main() -> None:
    asked, waiting = questions(), deque()
    half, teams = len(asked) // 2, sorted({team for _, team in asked})

    bandit = Bandit(teams, text_maps(), descriptions=True)
    print(f"before the restart: {serve(bandit, asked[:half], waiting):.0%} right")
    bandit.save("router.safetensors")

    bandit = Bandit.load("router.safetensors", text_maps())  # the waiting rewards still count
    print(f"after the restart: {serve(bandit, asked[half:], waiting):.0%} right")
    print({name: round(weight, 2) for name, weight in bandit.weights().items()})


if __name__ == "__main__":
    main()
