"""The examples in the manual and in `examples/` run as written."""

import ast
import re
import runpy
import shlex
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchbandits.environments import Legendre
from torchbandits.harness import cli, rank, report

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL, EXTENDING = ROOT / "docs" / "tutorial.md", ROOT / "docs" / "extending.md"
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
    "page",
    [p for p in PAGES if blocks(p) and p not in (TUTORIAL, EXTENDING)],
    ids=lambda page: page.name,
)
def test_a_page_runs_from_top_to_bottom(page, shell, without_pictures):
    run_page(page, shell)


def test_the_tutorial_ends_with_the_users_map_leading_in_tensorboard(shell, without_pictures):
    run_page(TUTORIAL, shell)
    events = EventAccumulator("runs/evidence").Reload()
    assert events.Scalars("top_maps/waves")[-1].value > 0.9
    assert events.Scalars("state/learned/trained/validation_loss")


def test_a_users_selector_and_estimator_learn_beside_alexp(shell, without_pictures):
    run_page(EXTENDING, shell)
    jobs = {path.parent.name: shell.summary(path.parent) for path in Path().glob("mine/*/job.json")}
    blind = shell.play("blind", "policy=uniform", "env.degree=5", "horizon=60", "runs=8")
    assert len({job["regret_mean"] for job in jobs.values()}) == 4
    assert all(job["regret_mean"] < blind["regret_mean"] / 3 for job in jobs.values())
    true_weight = np.load("mine/recent_errors,estimator=robust/curves.npz")["q/true_map"]
    assert true_weight[-1] > 2 * true_weight[0]

    build = runpy.run_path("my_estimator.py")["robust_ridge"]
    problem = Legendre(degree=1, terms=1).problem
    estimator = build(problem)
    for reward in [0.5] * 20 + [100.0]:  # plain ridge would end at 5.2
        estimator.update(torch.ones(1, 2, 1), torch.full((1, 2), reward))
    assert estimator.theta.flatten().tolist() == pytest.approx([0.5, 0.5], abs=0.01)


def test_the_notebook_goes_from_a_trained_network_to_weights_and_regret(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "layers.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    _, weights, curves, mistakes, regret = (each.data for each in outputs if "data" in each)
    weights = ast.literal_eval(weights["text/plain"])
    assert sum(q for name, q in weights.items() if name.startswith("trained")) > 0.7
    assert float(mistakes["text/plain"]) < 150
    assert "image/png" in curves and "image/png" in regret
    assert "300/300" in "".join(each.get("text", "") for each in outputs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)(.+?)\)", page.read_text(encoding="utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ], link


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


@pytest.mark.slow
def test_the_recommender_finds_each_taste_again_after_its_films_change(shell, monkeypatch):
    shares = re.findall(r"(\d+)%", printed_by("recommender.py", shell, monkeypatch))
    assert min(map(int, shares[1:])) >= 75  # a blind choice has about 20


@pytest.mark.slow
def test_the_router_with_a_budget_keeps_to_it_and_beats_blind_routing(shell, monkeypatch):
    printed = printed_by("budget_router.py", shell, monkeypatch)
    share, quality, blind = map(float, re.findall(r"\d+\.\d+", printed))
    assert share <= 30
    assert quality > blind + 0.05
