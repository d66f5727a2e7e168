"""`estimators.ecolog.logit` on lanes of float64, with the exponential and logarithm it needs."""

import math
from typing import Any

from torchbandits.kernels.jit import helper
from torchbandits.kernels.lanes import exponent_field, maximum, minimum, sqrt, to_exponent, where
from torchbandits.kernels.tuning import LEAST_REACH, POLISHING_STEPS

Lanes = Any

LOG_2, ROOT_2 = math.log(2), math.sqrt(2)
BIASED = 1.5 * 2**52 + 1023  # adding this rounds to a whole n, and leaves 1023 + n in the low bits
EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12))
ATANH_SERIES = tuple(1 / power for power in range(1, 18, 2))


@helper
def _cubic(terms: Any, x: Lanes, square: Lanes) -> Lanes:
    """Series are summed by fours (Estrin's scheme), so that few products wait for one another."""
    return (terms[0] + terms[1] * x) + (terms[2] + terms[3] * x) * square


@helper
def exp(z: Lanes) -> Lanes:
    """To a relative error of 1e-13, as are the others here."""
    z = minimum(maximum(z, -700), 700)
    rounded = z * (1 / LOG_2) + BIASED
    rest = z - (rounded - BIASED) * LOG_2
    square = rest * rest
    series = _cubic(EXP_SERIES[8:], rest, square)
    series = _cubic(EXP_SERIES[4:8], rest, square) + series * (square * square)
    series = _cubic(EXP_SERIES[:4], rest, square) + series * (square * square)
    return series * to_exponent(rounded)


@helper
def _twice_atanh(s: Lanes) -> Lanes:
    """ln((1 + s)/(1 − s)), for |s| up to 0.172."""
    square = s * s
    fourth = square * square
    series = _cubic(ATANH_SERIES[4:8], square, fourth) + ATANH_SERIES[8] * (fourth * fourth)
    return 2 * s * (_cubic(ATANH_SERIES[:4], square, fourth) + series * (fourth * fourth))


@helper
def log(x: Lanes) -> Lanes:
    power = exponent_field(x * ROOT_2) - 1023
    rest = x * to_exponent(BIASED - power)
    return power * LOG_2 + _twice_atanh((rest - 1) / (rest + 1))


@helper
def softplus_and_sigmoid(z: Lanes) -> tuple[Lanes, Lanes]:
    small = exp(-abs(z))
    halved = small > ROOT_2 - 1
    ratio = where(halved, small - 1, small) / (small + where(halved, small * 0 + 3, 2))
    log1p = _twice_atanh(ratio)
    log1p = where(halved, log1p + LOG_2, log1p)
    return maximum(z, 0) + log1p, where(z < 0, small, 1) / (1 + small)


@helper
def sigmoid(z: Lanes) -> Lanes:
    return 1 / (1 + exp(-z))


@helper
def slope(z: Lanes) -> Lanes:
    lesser = sigmoid(-abs(z))
    return lesser - lesser * lesser


@helper
def clamp(z: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return minimum(maximum(z, low), high)


@helper
def loss_and_gradient(logit: Lanes, reward: Lanes) -> tuple[Lanes, Lanes]:
    """ℓ(z) and μ(z) − r, for rewards of 0 or 1."""
    sign = 1 - 2 * reward
    loss, miss = softplus_and_sigmoid(sign * logit)
    return loss, sign * miss


@helper
def forecast_logit(mean: Lanes, variance: Lanes) -> Lanes:
    return mean / sqrt(1 + variance * (math.pi / 8))


@helper
def implicit_gradient(mean: Lanes, variance: Lanes, reward: Lanes) -> Lanes:
    sign = 1 - 2 * reward
    mean, variance = mean * sign, maximum(variance, 1e-30)
    bound = softplus_and_sigmoid(mean + log(variance))[0] / variance
    size = maximum(minimum(sigmoid(mean), bound), 1e-30)
    log_size, move = log(size), size * variance
    height, rise = softplus_and_sigmoid(move - mean)
    size = exp(log_size - (height + log_size) / (move * rise + 1))
    for _ in range(POLISHING_STEPS):
        chance = sigmoid(mean - size * variance)
        size += (chance - size) / (1 + variance * (chance - chance * chance))
    return sign * size


@helper
def minorant(
    centre: Lanes, mean: Lanes, squared_width: Lanes, middle: Lanes, reach: Lanes, dim: int
) -> tuple[Lanes, Lanes]:
    """`touching_point` and `secant_curvature`, on `mean` ± width within `middle` ± `reach`."""
    low = clamp(mean - sqrt(squared_width), middle - reach, middle + reach)
    high = clamp(mean + sqrt(squared_width), middle - reach, middle + reach)
    centre = clamp(centre, low, high)
    to_flat_end = maximum(where(centre > 0, high - centre, centre - low), LEAST_REACH)
    shift = squared_width / (dim * to_flat_end)
    point = clamp(centre - clamp(centre, -shift, shift), low, high)
    left = -abs(point)
    height, rise = softplus_and_sigmoid(left)
    least = left * 0 + math.inf
    for to_end in (minimum(low - point, -LEAST_REACH), maximum(high - point, LEAST_REACH)):
        mirrored = where(point > 0, -to_end, to_end)
        gap = softplus_and_sigmoid(left + mirrored)[0] - height - mirrored * rise
        least = minimum(least, gap / (to_end * to_end))
    return point, maximum(2 * least, 0)
