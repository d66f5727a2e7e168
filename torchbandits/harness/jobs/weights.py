"""What is kept of q_t at a sampled round: its mean over runs, and the runs apart."""

import torch
from torch import Tensor

MOST_RUNS = 1_024
ALL_WEIGHTS = 16_384  # runs times maps, up to which every weight is kept
LEADERS = 16  # beyond that, how many of each run's weights are

# These are kept as they are. Any other figure has an entry for each run, and its mean is kept.
BY_RUN = ("q_by_run", "maps_by_run", "true_map_by_run")
ARRAYS = ("q", "q_first_run", *BY_RUN)


def weight_figures(weights: Tensor, true_maps: Tensor | None) -> dict[str, Tensor]:
    """`weights` is `[runs, models]`, and `true_maps` is `[runs]`."""
    # Several times quicker than `torch.special.entr`, which is not vectorised.
    logarithms = weights.clamp_min(torch.finfo(weights.dtype).tiny).log_()
    figures = {"q": weights.mean(0), "q_first_run": weights[0]}
    figures["q/entropy"] = -logarithms.mul_(weights).sum(-1)
    if true_maps is not None:
        figures["q/true_map"] = weights.gather(1, true_maps[:, None]).squeeze(1)
        figures["true_map_by_run"] = figures["q/true_map"][:MOST_RUNS]
    return figures | _runs_apart(weights[:MOST_RUNS].float())


def _runs_apart(weights: Tensor) -> dict[str, Tensor]:
    """`q_by_run` is `[runs, kept]`. Unless it has all maps, `maps_by_run` says which it has."""
    if weights.numel() <= ALL_WEIGHTS or weights.shape[1] <= LEADERS:
        return {"q_by_run": weights}
    leading, maps = weights.topk(LEADERS)
    return {"q_by_run": leading, "maps_by_run": maps.int()}
