"""Gaussian processes that learn online, at a cost that a budget of rows bounds."""

from torchbandits.estimators.processes.estimator import Covariance, Processes

__all__ = ["Covariance", "Processes"]
