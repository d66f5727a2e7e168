"""Recommend five films at a time, from a catalogue that gains a new genre halfway.

The viewers are simulated. Each age group likes two genres, and looks less at lower slots.
"""

import random

from torchbandits import Bandit

TASTES = {
    "child": ["cartoon", "musical"],
    "teen": ["horror", "comedy"],
    "adult": ["drama", "documentary"],
}
GENRES = ["cartoon", "musical", "horror", "comedy", "drama", "western", "war", "romance"]
world = random.Random(0)


def films(numbers: range, genres: list[str]) -> dict[str, dict]:
    return {
        f"film-{number}": {"genre": world.choice(genres), "year": world.randint(1950, 2025)}
        for number in numbers
    }


def clicks(viewer: dict, film: dict, slot: int) -> bool:
    chance = 0.6 if film["genre"] in TASTES[viewer["age"]] else 0.03
    return world.random() < chance / (1 + slot) ** 0.5


def serve(bandit: Bandit, catalogue: dict[str, dict], visits: int) -> float:
    """Returns the share of the films shown that were to the viewer's taste."""
    liked = []
    for _ in range(visits):
        viewer = {"age": world.choice(list(TASTES)), "hour": world.randrange(24)}
        for decision in bandit.choose_slate(viewer, size=5):
            film = catalogue[decision.arm]
            bandit.learn(decision.id, clicks(viewer, film, decision.slot))
            liked.append(film["genre"] in TASTES[viewer["age"]])
    return sum(liked) / len(liked)


def main() -> None:
    catalogue = films(range(2_000), GENRES)
    bandit = Bandit(catalogue, arm_features=catalogue)
    print(f"at first: {serve(bandit, catalogue, 50):.0%} to the viewer's taste")
    print(f"later: {serve(bandit, catalogue, 50):.0%}")

    new = films(range(2_000, 2_300), ["documentary"])
    dramas = [name for name, film in catalogue.items() if film["genre"] == "drama"]
    bandit.update_arms(add=new, remove=dramas)  # adults lose all that they were known to like
    serve(bandit, catalogue | new, 50)
    print(f"with the new films: {serve(bandit, catalogue | new, 50):.0%}")


if __name__ == "__main__":
    main()
