"""The group lasso: batched, warm-started, and stopped by its duality gap."""

from torchbandits.estimators.lasso.fit import LassoFit, group_lasso
from torchbandits.estimators.lasso.online import OnlineGroupLasso
from torchbandits.estimators.lasso.solve import ConvergenceWarning

__all__ = ["ConvergenceWarning", "LassoFit", "OnlineGroupLasso", "group_lasso"]
