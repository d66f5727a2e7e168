"""The group lasso: batched, warm-started, and stopped by its duality gap."""

from torchbandits.estimators.lasso.confidence import confidence_figures, theorem_penalty
from torchbandits.estimators.lasso.eigenvalue import RestrictedEigenvalue, restricted_eigenvalue
from torchbandits.estimators.lasso.fit import LassoFit, group_lasso
from torchbandits.estimators.lasso.online import OnlineGroupLasso
from torchbandits.estimators.lasso.solve import ConvergenceWarning
from torchbandits.estimators.lasso.support import fit_on_support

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
