"""The picture of a ranking: how well each map predicts, and what its policy would earn."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchbandits.evaluation.ranking import MapScore, Ranking
from torchbandits.harness.pictures import short_label

MAPS_SHOWN = 30
LEADER, OTHER = "tab:blue", "0.6"
TITLES = {
    "clear": "One map predicts rewards best",
    "tied": "The log is too thin to tell the blue maps apart",
    "thin": "The log is too thin to tell",
}


def ranking_figure(ranking: Ranking, logged_value: float, confidence: float) -> Figure:
    scores = [*ranking.maps[:MAPS_SHOWN], ranking.baseline]
    leaders = () if ranking.verdict == "thin" else ranking.leaders
    colours = [LEADER if score in leaders else OTHER for score in scores]
    valued = ranking.baseline.value is not None
    figure = Figure(figsize=(5.5 + 4 * valued, 1.6 + 0.3 * len(scores)), layout="constrained")
    axes = figure.subplots(1, 1 + valued, sharey=True, squeeze=False)[0]
    unit = ranking.baseline.loss or 1.0
    axes[0].barh(range(len(scores)), [100 * (1 - s.loss / unit) for s in scores], color=colours)
    axes[0].axvline(0, color="black", linewidth=0.8)
    axes[0].set_yticks(range(len(scores)), [short_label(score.name) for score in scores])
    axes[0].set(xlabel="loss saved against no context (%)", ylim=(len(scores) - 0.4, -0.6))
    if valued:
        _draw_values(axes[1], scores, colours, logged_value)
        axes[1].set_xlabel(f"reward of the greedy policy, {100 * confidence:g}% interval")
    figure.suptitle(TITLES[ranking.verdict])
    return figure


def _draw_values(axes: Axes, scores: list[MapScore], colours: list[str], logged: float) -> None:
    for row, (score, colour) in enumerate(zip(scores, colours, strict=True)):
        if score.value is not None:
            axes.plot([score.value.low, score.value.high], [row, row], color=colour)
            axes.plot(score.value.value, row, "o", color=colour)
    axes.axvline(logged, color="black", linestyle="--", linewidth=0.8, label="logging policy")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)
