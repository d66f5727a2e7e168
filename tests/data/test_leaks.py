"""Which of a log's other columns are taken as its context."""

import numpy as np
import pandas as pd
import pytest

from torchbandits.data import read_log

ROWS = 120
RANDOM = np.random.default_rng(0)
ARM, CLICK = RANDOM.integers(3, size=ROWS), RANDOM.integers(2, size=ROWS)
NOISE, FEW = RANDOM.random(ROWS), RANDOM.integers(4, size=ROWS)
SHUFFLED = RANDOM.permutation(ROWS)
UNREADABLE = "holds times in another form than ISO 8601"


def log_with(name, column, reward=CLICK, rows=ROWS, **options):
    columns = {"arm": ARM, "reward": reward, "propensity": 1 / 3, "age": NOISE[::-1], name: column}
    return read_log(pd.DataFrame(columns).head(rows), **options)


@pytest.mark.parametrize(
    ("name", "column", "reason"),
    [
        ("created_at", NOISE, UNREADABLE),
        ("day", [f"{day + 1:02}/05/2024" for day in FEW], UNREADABLE),
        ("clicked_at", np.where(CLICK, "2024-05-01T10:00", ""), "follows from the reward"),
        ("basket", [["tea"] * click for click in CLICK], "follows from the reward"),
        ("pscore", NOISE, "holds propensities"),
        ("id", FEW, "is an identifier"),
        ("userId", SHUFFLED, "is an identifier"),
        ("line", np.arange(ROWS), "is an identifier"),
        ("clock", 1.7e9 + NOISE.cumsum(), "is an identifier"),
        ("site", "shop", "never varies"),
        ("price", np.array([9.5, 4.0, 9.5])[ARM], "follows from the arm played"),
        ("outcome", np.array(["left", "bought"])[CLICK], "follows from the reward"),
        ("revenue", CLICK * NOISE, "follows from the reward"),
        ("seconds_on_page", np.where(CLICK, NOISE, np.nan), "follows from the reward"),
        ("session", [f"s{number}" for number in SHUFFLED], "is an identifier"),
    ],
)
def test_a_column_that_is_no_context_is_left_out_with_its_reason(name, column, reason):
    log = log_with(name, column)
    assert (log.context_names, log.left_out) == (["age"], {name: reason})


def test_a_real_reward_in_another_unit_is_left_out():
    assert log_with("cents", 100 * NOISE, NOISE).left_out == {"cents": "follows from the reward"}


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("country_id", FEW),
        ("comment", [f"note {number}" for number in SHUFFLED]),
        ("shown_at", pd.date_range("2024-05-01", periods=ROWS, freq="h")),
        ("tags", [["news", f"t{number}"] for number in SHUFFLED]),
        ("paid", NOISE),  # its name ends in "id"
        ("visits", SHUFFLED),
        ("temperature", np.sort(NOISE)),
        ("interest", CLICK + 2 * NOISE),  # it predicts the reward without giving it away
        ("device", np.array(["phone", "tablet", "desktop", "tv"])[FEW]),
    ],
)
def test_an_honest_column_is_kept(name, column):
    log = log_with(name, column)
    assert (log.context_names, log.left_out) == (["age", name], {})


def test_a_match_in_a_few_rows_is_taken_for_chance():
    assert log_with("member", CLICK, rows=10).context_names == ["age", "member"]


def test_a_column_that_is_asked_for_is_kept():
    assert log_with("revenue", CLICK * NOISE, context=["revenue"]).context_names == ["revenue"]


def test_codes_under_an_identifiers_name_are_categories():
    assert log_with("country_id", FEW).contexts["country_id"].tolist() == [str(n) for n in FEW]
