"""The picture of a confidence set, and names as any picture shows them."""

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from torchbandits.harness.boards.fonts import legible
from torchbandits.harness.escape import for_figure, one_line

LONGEST_LABEL = 32


def confidence_ellipse(outline: NDArray, estimate: NDArray, truth: NDArray) -> Image.Image:
    """`outline` is `[points, 2]`, and the others are `[2]`."""
    figure = Figure(figsize=(5, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.fill(*outline.T, alpha=0.25, label="confidence set")
    axes.plot(*estimate, "o", label="estimate")
    axes.plot(*truth, "*", markersize=14, label="θ*")
    axes.set(xlabel="θ₁", ylabel="θ₂", title="Confidence set (first run)")
    axes.set_aspect("equal", adjustable="datalim")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba()))


def shortened(name: str) -> str:
    if len(name) > LONGEST_LABEL:
        name = f"{name[: LONGEST_LABEL // 2]}…{name[1 - LONGEST_LABEL // 2 :]}"
    return legible(one_line(name))


def short_label(name: str) -> str:
    """For Matplotlib."""
    return for_figure(shortened(name))


def plain_text(text: str) -> str:
    """For Matplotlib, at full length."""
    return for_figure(legible(one_line(text)))
