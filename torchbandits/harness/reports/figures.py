"""A report's figures. Each is drawn if the sweep holds what it needs."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from torchbandits.harness.pictures import MAP_COLOURS
from torchbandits.harness.reports import panels
from torchbandits.harness.reports.numbers import regret_against_numbers
from torchbandits.harness.reports.results import Captions, Problems, natural_order
from torchbandits.harness.reports.sheets import Panel, Sheet, line_styles

MOST_SETTINGS = 6  # of one policy in a panel; a search may have tried hundreds
MOST_LINES = 10  # past these in a panel, each policy shows fewer settings
BARS_HEIGHT = 2.8  # inches

# A panel for each problem, with a line for each job that has the curve.
BY_PROBLEM: dict[str, tuple[str, Callable[..., None]]] = {
    "regret": ("regret_mean", panels.regret),
    "cost": ("loop_seconds", panels.cost),
    "visited": ("agents/visited", panels.visited),
    "true_map": ("q/true_map", panels.true_map),
}


def save_figures(
    problems: Problems, folder: Path, weights_round: int | None, names: Mapping[str, str] | None
) -> list[str]:
    """Write each figure as PNG and PDF, and return the names of the PNG files."""
    return [sheet.save(folder) for sheet in sheets(problems, weights_round, names)]


def sheets(
    problems: Problems, weights_round: int | None = None, names: Mapping[str, str] | None = None
) -> list[Sheet]:
    captions = Captions(problems, names)
    for count in range(MOST_SETTINGS, 0, -1):
        shown = _best_settings(problems, count)
        if max(map(len, shown.values())) <= MOST_LINES:
            break
    regret, *others = _by_problem(shown, captions)
    if sum(map(len, shown.values())) < len(captions.results):
        regret.note = f"The best {f'{count} settings' if count > 1 else 'setting'} of each policy"
    every = [
        regret,
        *regret_against_numbers(captions),
        *others,
        *_by_job(shown, captions, weights_round),
    ]
    return [sheet for sheet in every if sheet.panels]


def _best_settings(problems: Problems, count: int) -> Problems:
    """Each problem's jobs come in the order of their regret."""
    shown: Problems = {}
    for problem, jobs in problems.items():
        kept = shown[problem] = {}
        for label, job in jobs.items():
            if sum(other.policy == job.policy for other in kept.values()) < count:
                kept[label] = job
    return shown


def _by_problem(problems: Problems, captions: Captions) -> Iterator[Sheet]:
    labelled = (pair for jobs in problems.values() for pair in jobs.items())
    styles = line_styles({captions.policies[label]: job.policy for label, job in labelled})
    for name, (curve, draw) in BY_PROBLEM.items():
        drawn = {}
        for problem, jobs in problems.items():
            named = {captions.policies[label]: job for label, job in jobs.items()}
            lines = [
                (named[label], style)
                for label, style in styles.items()
                if label in named and curve in named[label].curves
            ]
            if lines:
                drawn[captions.problems[problem]] = partial(draw, lines)
        yield Sheet(name, drawn)


def _by_job(problems: Problems, captions: Captions, weights_round: int | None) -> Iterator[Sheet]:
    """A panel for each job that has weights."""
    selectors = {
        "; ".join(filter(None, [captions.policies[label], captions.problems[problem]])): jobs[label]
        for problem, jobs in problems.items()
        for label in sorted(jobs, key=natural_order)
        if "q" in jobs[label].curves
    }
    looks = panels.map_looks(list(selectors.values()))

    def each(draw: Callable[..., None], *options: object) -> dict[str, Panel]:
        return {title: partial(draw, job, *options, looks) for title, job in selectors.items()}

    yield Sheet("weights", each(panels.weights_at, weights_round), height=BARS_HEIGHT)
    is_few = len(looks) <= len(MAP_COLOURS)
    yield Sheet("q", each(panels.weights_over_rounds), shares_legend=is_few)
    yield Sheet("confidence", panels.confidence_panels(selectors))
    alone: dict[str, Panel] = {}
    for problem, jobs in problems.items():
        for label in sorted(jobs, key=natural_order):
            if "single_map_regret" in jobs[label].summary:
                draw = partial(panels.maps_alone, jobs[label], looks)
                alone.setdefault(captions.problems[problem], draw)
    yield Sheet("maps_alone", alone, height=BARS_HEIGHT)
