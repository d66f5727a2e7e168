"""The pictures that a job puts in TensorBoard."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from numpy.typing import NDArray

from torchbandits.harness.escape import for_figure

HEATMAP_ROWS = 12  # more cannot be read on a card in TensorBoard
LONGEST_LABEL = 32


def weights_heatmap(
    rounds: NDArray, weights: NDArray, names: Sequence[str], true_map: int | None
) -> Figure:
    """`weights` is `[rounds, models]`. Maps of high peak and final weight get a row each."""
    standing = weights.max(0) + weights[-1]
    if true_map is not None:
        standing[true_map] = np.inf
    shown = np.argsort(-standing, kind="stable")[:HEATMAP_ROWS]
    shown = shown[np.argsort(-weights[-1, shown], kind="stable")]
    labels = [("(true) " if j == true_map else "") + short_label(names[j]) for j in shown]
    rows = weights[:, shown].T
    if others := len(names) - len(shown):
        labels.append(f"the other {others:,}")
        rows = np.vstack([rows, (1 - rows.sum(0)).clip(min=0)])

    figure = Figure(figsize=(5.4, 3.5), layout="constrained")
    axes = figure.subplots()
    edges = np.r_[0, rounds], np.arange(len(rows) + 1) - 0.5
    mesh = axes.pcolormesh(*edges, rows, norm=PowerNorm(0.5, vmin=0, vmax=1), cmap="viridis")
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    whose = "mean over runs" if true_map is None else "first run"
    axes.set(xlabel="round", title=f"Weight of each map ({whose})")
    figure.colorbar(mesh, ticks=[0, 0.01, 0.1, 0.25, 0.5, 1])
    return figure


def confidence_ellipse(outline: NDArray, estimate: NDArray, truth: NDArray) -> Figure:
    """`outline` is `[points, 2]`, and the others are `[2]`."""
    figure = Figure(figsize=(5, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.fill(*outline.T, alpha=0.25, label="confidence set")
    axes.plot(*estimate, "o", label="estimate")
    axes.plot(*truth, "*", markersize=14, label="θ*")
    axes.set(xlabel="θ₁", ylabel="θ₂", title="Confidence set (first run)")
    axes.set_aspect("equal", adjustable="datalim")
    axes.legend()
    return figure


def short_label(name: str) -> str:
    if len(name) > LONGEST_LABEL:
        name = f"{name[: LONGEST_LABEL // 2]}…{name[1 - LONGEST_LABEL // 2 :]}"
    return for_figure(name)
