"""Small problems over the ball ‖θ‖ ≤ S, solved in the eigenvectors of a matrix."""

import torch
from torch import Tensor

NEWTON_STEPS = 12
BISECTIONS = 24
LOG_MULTIPLIERS = (-20.0, 20.0)


def nearest_in_ball(point: Tensor, metric: Tensor, radius: float) -> Tensor:
    """argmin of ‖θ − point‖_metric over the ball: `[..., dim]`, `[..., dim, dim]`."""
    values, vectors = torch.linalg.eigh(metric)
    pull = values * _rotated(point, vectors)
    multiplier = torch.zeros_like(point[..., :1])
    for _ in range(NEWTON_STEPS):  # 1/‖θ‖ is concave in the multiplier, so these never overshoot
        squares = (pull / (values + multiplier)).square()
        length = squares.sum(-1, keepdim=True)
        rate = (squares / (values + multiplier)).sum(-1, keepdim=True).clamp_min(1e-30)
        multiplier = multiplier + (length.sqrt() / radius - 1).clamp_min(0) * length / rate
    nearest = _rotated(pull / (values + multiplier), vectors.mT)
    return nearest.where(multiplier > 0, point)


def farthest_point(
    direction: Tensor, centre: Tensor, metric: Tensor, room: Tensor, radius: float | None
) -> Tensor:
    """argmax of direction·θ over ‖θ − centre‖²_metric ≤ room, and over the ball if one is given.

    `room` is `[...]`, `metric` is `[..., dim, dim]`, and the others are `[..., dim]`.
    """
    values, vectors = torch.linalg.eigh(metric)
    direction, centre = _rotated(direction, vectors), _rotated(centre, vectors)

    def farthest(multiplier: Tensor) -> Tensor:
        """Over the ellipsoid that is the first constraint plus `multiplier` times the second."""
        keeps = values / (values + multiplier)
        spare = (radius or 0) ** 2 - (keeps * centre.square()).sum(-1, keepdim=True)
        way = direction / (values + multiplier)
        length = (way * direction).sum(-1, keepdim=True).clamp_min(1e-30)
        reach = ((room.unsqueeze(-1) + multiplier * spare).clamp_min(0) / length).sqrt()
        return keeps * centre + reach * way

    if radius is None:
        return _rotated(farthest(torch.zeros_like(values)), vectors.mT)
    low, high = (torch.full_like(centre[..., :1], end) for end in LOG_MULTIPLIERS)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        outside = farthest(middle.exp()).norm(dim=-1, keepdim=True) > radius
        low, high = middle.where(outside, low), high.where(outside, middle)
    return _rotated(farthest(high.exp()), vectors.mT)


def _rotated(vector: Tensor, basis: Tensor) -> Tensor:
    return (vector.unsqueeze(-2) @ basis).squeeze(-2)
