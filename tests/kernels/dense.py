"""Ridge and ECOLog for one belief, with a dense precision matrix and general solvers."""

import math

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit


def assert_near(found, expected, dtype, slack=1):
    tolerance = slack * (2e-4 if dtype == torch.float32 else 1e-9)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def assert_same_state(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def learn_rows(model, *block):
    """The errors and log likelihoods of learning each row in turn, `[2, rows, ...]`."""
    rows = ([part if part is None else part[row] for part in block] for row in range(len(block[0])))
    return torch.stack([torch.stack(model.learn(*row)) for row in rows], 1)


class Dense:
    def __init__(self, dim, prior):
        self.precision, self.theta = np.eye(dim) / prior, np.zeros(dim)

    def score(self, x):
        return x @ self.theta, np.sqrt(np.sum(x * np.linalg.solve(self.precision, x.T).T, -1))

    def add_parabola(self, x, gradient, curvature):
        """Add a loss with this gradient at the present x·θ, and move to the new least."""
        self.precision = self.precision + curvature * np.outer(x, x)
        self.theta = self.theta - gradient * np.linalg.solve(self.precision, x)


class DenseRidge(Dense):
    def __init__(self, dim, prior, noise):
        super().__init__(dim, prior)
        self.noise = noise

    def learn(self, x, reward, weight):
        mean, spread = self.score(x)
        error, variance = reward - mean, spread**2 + self.noise**2
        self.add_parabola(x, -error * weight / self.noise**2, weight / self.noise**2)
        return error, -(error**2 / variance + math.log(math.tau * variance)) / 2


def loss(logit, reward):
    return np.logaddexp(0, logit) - reward * logit


class DenseECOLog(Dense):
    def __init__(self, dim, bound, delta, certified):
        super().__init__(dim, bound**2 / dim)
        self.bound, self.certified = bound, certified
        self.squared_radius = dim - 2 * math.log(delta)

    def learn(self, x, reward, active):
        mean, spread = self.score(x)
        forecast = mean / math.sqrt(1 + math.pi * spread**2 / 8)
        step = brentq(lambda c: c - reward + expit(mean + c * spread**2), -1, 1, xtol=1e-14)
        centre = mean + step * spread**2
        if active and self.certified:
            self._certify(x, reward, centre, loss(forecast, reward))
        elif active:
            curvature = expit(centre) * expit(-centre)
            self.add_parabola(x, -step * (1 + curvature * spread**2), curvature)
        return reward - expit(forecast), -loss(forecast, reward)

    def _certify(self, x, reward, centre, forecast_loss):
        (mean, spread), reach = self.score(x), self.bound * np.linalg.norm(x)
        width = math.sqrt(self.squared_radius) * spread
        low, high = np.clip([mean - width, mean + width], -reach, reach)
        centre = np.clip(centre, low, high)
        shift = width**2 / len(x) / max(high - centre if centre > 0 else centre - low, 1 / 32)
        point = np.clip(centre - np.clip(centre, -shift, shift), low, high)
        ends = np.array([min(low - point, -1 / 32), max(high - point, 1 / 32)])
        value, gradient = loss(point, reward), expit(point) - reward
        curvature = min(2 * (loss(point + ends, reward) - value - gradient * ends) / ends**2)
        theta, precision = self.theta, self.precision
        self.add_parabola(x, gradient + curvature * (mean - point), curvature)
        move, offset = self.theta - theta, x @ self.theta - point
        least = move @ precision @ move / 2 + value + gradient * offset + curvature * offset**2 / 2
        self.squared_radius += 2 * (forecast_loss - least)
