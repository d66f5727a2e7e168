"""A report's figures and tables, on results that are made up so that their answers are known."""

import csv
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from scipy import stats

from torchbandits.harness import config_path
from torchbandits.harness.curves import save_curves
from torchbandits.harness.escape import for_latex
from torchbandits.harness.records import Job, split_override, write_json
from torchbandits.harness.report import write_report
from torchbandits.harness.reports.captions import PALETTE, POLICIES, line_styles
from torchbandits.harness.reports.figures import sheets
from torchbandits.harness.reports.results import read_jobs, rename_maps
from torchbandits.harness.reports.sheets import own_look

AWKWARD = [r"$\x$_{a}^b", r"50%&#~\input{x}", "[1]--<b>|*", "_größe κ"]


def store(folder, overrides, regret, rounds=1_000_000, q=(0.4, 0.3, 0.2, 0.1), **summary):
    """A finished job whose regret grows evenly, and whose first map leads."""
    place = folder / str(len(list(folder.iterdir())))
    place.mkdir()
    given = dict(map(split_override, overrides))
    env = {key: value for key, value in given.items() if key.startswith("env.")}
    Job({"env": env, "delay": given.get("delay")}, {"policy": given["policy"]}, overrides).save(
        place
    )
    share = np.linspace(0, 1, 9)[1:]
    curves = {"regret_mean": regret * share, "regret_stderr": share, "loop_seconds": share}
    curves |= dict.fromkeys(["rounds", "sample_rounds"], (rounds * share).astype(int))
    save_curves(place / "curves.npz", curves | {"q": np.broadcast_to(q, (8, np.shape(q)[-1]))})
    figures = {"regret": [regret - 1, regret + 1], "regret_mean": regret, "regret_stderr": 1}
    figures |= {"regret_median": regret, "loop_seconds": 1, "horizon": rounds, "models": AWKWARD}
    write_json(place / "summary.json", figures | {"runs": 2, "seed": 0, "maps": 4} | summary)


def drawn(folder, name, *options):
    (sheet,) = (sheet for sheet in sheets(read_jobs(folder)[0], *options) if sheet.name == name)
    figure = sheet.figure()
    with own_look():
        figure.draw_without_rendering()
    assert_nothing_collides(figure)
    return figure


def assert_nothing_collides(figure):
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    boxes = [each.get_window_extent() for each in (*legends, *figure.axes)]
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        low, high = sorted(axis.get_view_interval())
        shown = (tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high)
        boxes += [
            text.get_window_extent()
            for text in (axis.label, *(t.label1 for t in shown))
            if text.get_text()
        ]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    assert all(figure.bbox.padded(1).contains(*point) for box in boxes for point in box.corners())


def lines(axes):
    return {line.get_label(): line for line in axes.lines if line.get_label()[0] != "_"}


def test_settings_share_a_colour_and_regret_is_drawn_against_them(tmp_path):
    for optimism, regret in ((10, 300), (0.5, 8), (0.501, 7), (2.5, 5)):
        store(tmp_path, ["policy=alexp", f"policy.optimism={optimism}", "runs=2"], regret)
    store(tmp_path, ["policy=evidence", "runs=2"], 6)
    *settings, evidence = lines(drawn(tmp_path, "regret").axes[0]).values()
    assert settings[-1].get_label() == "ALEXP, optimism = 10"
    assert len({line.get_color() for line in settings}) == 1
    assert len({str(line._unscaled_dash_pattern) for line in settings}) == 4
    against = lines(drawn(tmp_path, "regret_by_policy.optimism").axes[0])
    assert against["ALEXP"].get_xydata().tolist() == [[0.5, 8], [0.501, 7], [2.5, 5], [10, 300]]
    assert against["ALEXP"].get_color() == settings[0].get_color() != evidence.get_color()
    assert list(against["Evidence weights"].get_ydata()) == [6, 6]


def test_regret_is_drawn_against_kappa_with_a_panel_for_each_other_setting(tmp_path):
    for dim, norm in itertools.product((2, 10), (1, 3, 5)):
        overrides = ["policy=gloc", f"env.dim={dim}", f"env.norm={norm}"]
        store(tmp_path, overrides, dim * norm, facts={"kappa": 10.0**norm})
    small, large = drawn(tmp_path, "regret_by_kappa").axes
    assert (small.get_title(), large.get_title()) == ("dimension = 2", "dimension = 10")
    assert lines(large)["GLOC"].get_xydata().tolist() == [[10, 10], [1e3, 30], [1e5, 50]]


def test_a_search_is_drawn_as_points_and_its_best_curves(tmp_path):
    for n in range(9):
        store(tmp_path, ["policy=ucb", f"policy.a={n / 7}", f"policy.b={n % 4}.{n}"], 20 - n)
    (points,) = lines(drawn(tmp_path, "regret_by_policy.b").axes[0]).values()
    assert (len(points.get_xdata()), points.get_linestyle()) == (9, "None")
    shown = lines(drawn(tmp_path, "regret").axes[0]).values()
    assert sorted(line.get_ydata()[-1] for line in shown) == list(range(12, 18))


def test_among_many_jobs_each_policy_shows_its_best_setting(tmp_path):
    for place, policy in enumerate(["ucb", "gloc", "etc", "ets", "ol2m", "corral"]):
        for value in (1, 2):
            store(tmp_path, [f"policy={policy}", f"policy.{policy}={value}"], 10 * place + value)
    shown = lines(drawn(tmp_path, "regret").axes[0]).values()
    assert sorted(line.get_ydata()[-1] for line in shown) == [1, 11, 21, 31, 41, 51]
    against = lines(drawn(tmp_path, "regret_by_policy.ucb").axes[0]).values()
    assert sorted(line.get_ydata()[-1] for line in against) == [2, 11, 21, 31, 41, 51]


def test_regret_is_drawn_against_the_delay(tmp_path):
    for policy, delay in itertools.product(("alexp", "ucb"), (0, 10, 100, 1000)):
        store(tmp_path, [f"policy={policy}", f"delay={delay}"], 100 + delay)
    (axes,) = drawn(tmp_path, "regret_by_delay").axes
    assert lines(axes)["UCB"].get_xydata().tolist() == [[d, 100 + d] for d in (0, 10, 100, 1000)]
    assert [text.get_text() for text in axes.get_xticklabels()] == ["0", "10", "100", "1,000"]


def test_among_many_maps_each_that_is_shown_has_a_name_and_one_look(tmp_path):
    names = [f"layer {n}" for n in range(40)]
    for policy, first in (("alexp", 0), ("evidence", 3), ("stacking", 20)):
        q = np.full(40, 0.2 / 35)
        q[first : first + 5] = 0.16
        store(tmp_path, [f"policy={policy}"], 1, q=q, models=names)
    shown = (pair for axes in drawn(tmp_path, "q").axes for pair in lines(axes).items())
    looks = {(name, line.get_color(), line.get_linestyle()) for name, line in shown}
    assert len(looks) == len({look[0] for look in looks}) == len({look[1:] for look in looks}) == 14
    bars = drawn(tmp_path, "weights").axes[-1]
    labels = [text.get_text() for text in bars.get_yticklabels()]
    assert set(names[20:25]) < set(labels) and labels[-1] == "the other 27"
    assert sum(bar.get_width() for bar in bars.patches) == pytest.approx(1)


def test_the_weights_are_those_of_the_last_round_unless_asked(tmp_path):
    q = np.c_[np.linspace(0.1, 0.8, 8), np.linspace(0.9, 0.2, 8)]
    store(tmp_path, ["policy=alexp"], 1, rounds=80, q=q, models=["a", "b"])
    for wanted, shown in ((None, 80), (20, 20)):
        (axes,) = drawn(tmp_path, "weights", wanted).axes
        assert f"round {shown}," in axes.get_xlabel()
        assert axes.patches[0].get_width() == pytest.approx(shown / 100)


def test_jobs_are_picked_and_renamed(tmp_path, without_pictures):
    for terms, (policy, bonus) in itertools.product((1, 2), (("ucb", 1), ("ucb", 2), ("etc", 1))):
        store(tmp_path, [f"policy={policy}", f"policy.bonus={bonus}", f"env.terms={terms}"], bonus)
    names = {"ucb": "Ours & yours", "etc policy.bonus=1": "Theirs", AWKWARD[0]: "first"}
    text = write_report(tmp_path, only=["ucb*=2", "etc", "*terms=2"], names=names)
    assert [line.split("|")[2].strip() for line in text.splitlines()[2:4]] == [
        "Theirs",
        "Ours & yours policy.bonus=2",
    ]
    assert "terms=1" not in text and "bonus=1" not in text
    assert r"Ours \& yours & 2.00" in (tmp_path / "report.tex").read_text()
    rename_maps(results := read_jobs(tmp_path)[0], names)
    figures = {sheet.name: sheet for sheet in sheets(results, None, names)}
    assert "Ours & yours, bonus = 2" in lines(figures["regret"].figure().axes[0])
    assert "first" in lines(figures["q"].figure().axes[0])
    for wrong in ({"only": ["alexp"]}, {"names": {"alexp": "x"}}):
        with pytest.raises(ValueError, match=r"alexp \w+ none of 'etc'|none of 'ucb'"):
            write_report(tmp_path, **wrong)


def test_every_policy_has_words_and_a_look_of_its_own():
    names = [path.stem for path in Path(config_path()).glob("policy/*.yaml")]
    assert set(names) <= POLICIES.keys()
    styles = line_styles({name: name for name in [*names, "mine"]})
    assert len({(style["color"], style["marker"]) for style in styles.values()}) == len(styles)
    assert line_styles({"mine": "mine"})["mine"] == styles["mine"]


@pytest.mark.parametrize("red_share", [0.11238, 0.29275], ids=["protanopia", "deuteranopia"])
def test_the_colours_differ_for_the_colour_blind(red_share):
    """Such a reader sees one mixture of red and green (Viénot, Brettel and Mollon, 1999)."""
    light = np.array([to_rgb(colour) for colour in PALETTE]) ** 2.2
    seen = np.c_[light[:, :2] @ [red_share, 1 - red_share], light[:, 2]] ** (1 / 2.2)
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(seen, 2)) > 0.07


@pytest.mark.usefixtures("without_pictures")
def test_data_sets_are_summed_up_by_ranks_and_a_geometric_mean(tmp_path):
    regrets = np.array([[10, 20, 30], [300, 400, 400], [9, 3, 10], [0, 5, 6]])
    for data, row in zip("abcd", regrets.tolist(), strict=True):
        for policy, regret in zip(("ucb", "alexp", "mine"), row, strict=True):
            store(tmp_path, [f"policy={policy}", f"env.path=data/{data}.csv"], regret)
    store(tmp_path, ["policy=mine", "env.path=data/unfinished.csv"], 1)
    text = write_report(tmp_path)
    assert "over the 4 problems of 5" in text and "leaves out 1" in text
    with (tmp_path / "ranks.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["policy"] for row in rows] == ["ucb", "alexp", "mine"]
    found = np.array([[row["mean_rank"], row["geometric_mean"]] for row in rows], float).T
    np.testing.assert_allclose(found[0], stats.rankdata(regrets, axis=1).mean(0))
    np.testing.assert_allclose(found[1], stats.gmean(regrets[:3]))
    assert r"b & UCB & 300.00 $\pm$ 1.00" in (tmp_path / "report.tex").read_text()


def test_latex_gets_no_sign_that_it_would_act_on():
    assert for_latex(r"\x{a_b}$5%") == r"\textbackslash{}x\{a\_b\}\$5\%"
    assert for_latex("[a]--#&^~κ") == r"{[}a]-{}-\#\&\textasciicircum{}\textasciitilde{}$\kappa$"


def test_users_names_are_drawn_as_written(tmp_path):
    store(tmp_path, ["policy=_$a$"], 1)
    (legend,) = drawn(tmp_path, "q").legends
    assert [text.get_text().strip() for text in legend.texts] == AWKWARD
    assert not any(text.get_parse_math() for text in legend.texts)
    assert list(lines(drawn(tmp_path, "regret").axes[0])) == [" _$a$"]


def test_a_long_label_breaks_between_its_settings(tmp_path):
    for value in (0.25, 0.5):
        store(tmp_path, ["policy=etc", f"policy.share_of_all_the_rounds={value}"], 1)
    (legend,) = drawn(tmp_path, "regret").legends
    assert legend.texts[0].get_text() == "Explore, then commit,\nshare of all the rounds = 0.25"


def pdf_text(path):
    return subprocess.check_output(["pdftotext", "-layout", path, "-"], text=True)


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs TeX")
def test_users_names_can_be_read_back_from_the_pdf_and_the_typeset_table(tmp_path):
    for name in AWKWARD:
        store(tmp_path, [f"policy={name}"], 2)
    write_report(tmp_path)
    for figure in ("regret", "weights", "q"):
        assert all(name in pdf_text(tmp_path / f"{figure}.pdf") for name in AWKWARD)
    packages = r"\usepackage[T1]{fontenc}\usepackage{booktabs,lmodern}"
    paper = (
        rf"\documentclass{{article}}{packages}\begin{{document}}\input{{report}}\end{{document}}"
    )
    (tmp_path / "paper.tex").write_text(paper)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True)
    assert all(name in pdf_text(tmp_path / "paper.pdf") for name in AWKWARD)
