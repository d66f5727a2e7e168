"""Vectors and rewards to parameters and uncertainty."""

from torchbandits.estimators.online import Forecast, OnlineEstimator
from torchbandits.estimators.ridge import Ridge

__all__ = ["Forecast", "OnlineEstimator", "Ridge"]
