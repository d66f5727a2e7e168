"""Vectors and rewards to parameters and uncertainty."""

from torchbandits.estimators.ecolog import ECOLog
from torchbandits.estimators.lasso import LassoFit, OnlineGroupLasso, group_lasso
from torchbandits.estimators.mle import LogisticMLE
from torchbandits.estimators.online import Forecast, OnlineEstimator
from torchbandits.estimators.ridge import Ridge

__all__ = [
    "ECOLog",
    "Forecast",
    "LassoFit",
    "LogisticMLE",
    "OnlineEstimator",
    "OnlineGroupLasso",
    "Ridge",
    "group_lasso",
]
