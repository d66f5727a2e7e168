"""The group lasso: batched, warm-started, and stopped by its duality gap."""

from torchbandits.estimators.lasso.confidence import (
    RestrictedEigenvalue,
    confidence_figures,
    restricted_eigenvalue,
    theorem_penalty,
)
from torchbandits.estimators.lasso.fit import ConvergenceWarning, LassoFit, group_lasso
from torchbandits.estimators.lasso.online import OnlineGroupLasso, fit_on_support

__all__ = [
    "ConvergenceWarning",
    "LassoFit",
    "OnlineGroupLasso",
    "RestrictedEigenvalue",
    "confidence_figures",
    "fit_on_support",
    "group_lasso",
    "restricted_eigenvalue",
    "theorem_penalty",
]
