"""Online logistic regression at O(dim²) a reward, with confidence sets."""

from torchbandits.estimators.ecolog.calibrated import CalibratedECOLog, LogitCalibration
from torchbandits.estimators.ecolog.estimator import ECOLog

__all__ = ["CalibratedECOLog", "ECOLog", "LogitCalibration"]
