"""The examples in the manual and in `examples/` run as written."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchbandits.harness import cli, rank, report

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
COMMANDS = {
    "torchbandits": cli.main,
    "torchbandits-report": report.main,
    "torchbandits-rank": rank.main,
}


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def run_page(page, shell):
    for language, title, text in blocks(page):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(text, {})
        else:
            for program, *arguments in (shlex.split(line, True) for line in text.splitlines()):
                if program == "python":
                    runpy.run_path(*arguments)
                elif program != "make":
                    finished = shell.call(COMMANDS[program], *arguments)
                    assert finished.code == 0, finished.err


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p != TUTORIAL], ids=lambda page: page.name
)
def test_a_page_runs_from_top_to_bottom(page, shell, without_pictures):
    run_page(page, shell)


def test_the_tutorial_ends_with_the_users_map_leading_in_tensorboard(shell, without_pictures):
    run_page(TUTORIAL, shell)
    events = EventAccumulator("runs/evidence").Reload()
    assert events.Scalars("top_maps/waves")[-1].value > 0.9
    assert events.Scalars("state/learned/trained/validation_loss")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)(.+?)\)", page.read_text(encoding="utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], link


def printed_by(script, shell, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return shell.capsys.readouterr().out


def test_the_router_is_mostly_right_after_its_restart(shell, monkeypatch):
    printed = printed_by("router.py", shell, monkeypatch)
    assert int(re.search(r"after the restart: (\d+)%", printed)[1]) >= 75


def test_a_users_own_checkpoint_wins(shell, monkeypatch):
    printed = printed_by("own_checkpoint.py", shell, monkeypatch)
    weights = {
        name: float(q) for name, q in re.findall(r"^(\w+): ([\d.]+)$", printed, re.MULTILINE)
    }
    assert max(weights, key=weights.get) == "trained"
    assert weights["untrained"] < 0.1


def test_the_recommender_finds_each_taste_again_after_its_films_change(shell, monkeypatch):
    shares = re.findall(r"(\d+)%", printed_by("recommender.py", shell, monkeypatch))
    assert min(map(int, shares[1:])) >= 75  # a blind choice has about 20


def test_the_router_with_a_budget_keeps_to_it_and_beats_blind_routing(shell, monkeypatch):
    printed = printed_by("budget_router.py", shell, monkeypatch)
    share, quality, blind = map(float, re.findall(r"\d+\.\d+", printed))
    assert share <= 30
    assert quality > blind + 0.05
