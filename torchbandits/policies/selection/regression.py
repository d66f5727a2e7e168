"""The group lasso as the selectors use it: over all maps, with weights and a penalty schedule."""

from torch import Tensor, nn

from torchbandits.estimators.lasso import OnlineGroupLasso, confidence_figures
from torchbandits.policies.defaults import is_logistic
from torchbandits.policies.selection.schedules import Decay, Schedule, TheoremPenalty, filled
from torchbandits.problem import Offer, Problem

TOLERANCE = 1e-4  # of the relative duality gap; a tighter one does not lower regret


class RewardModel(nn.Module):
    """θ̂_t, fitted to every reward so far on all maps side by side.

    In the per-arm form, a map's group weight is the root mean square length of its features, so
    that no map enters the support by its scale alone. In the shared form the weights are 1, as
    the paper's theorem assumes.
    """

    def __init__(self, problem: Problem, penalty: Schedule | None) -> None:
        super().__init__()
        self.problem = problem
        scale = 0.03 if problem.per_arm else TheoremPenalty(0.036)(1, problem)
        self.penalty = filled(penalty, Decay(scale, 0.5))
        self.lasso = OnlineGroupLasso(
            problem.layout,
            problem.runs,
            arms=problem.arms if problem.per_arm else None,
            loss="logistic" if is_logistic(problem) else "squared",
            tol=TOLERANCE,
            dtype=problem.dtype,
            device="cpu",
        )

    def append(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        self.lasso.append(offer.played(arm), reward, arm)

    def refit(self) -> None:
        weights = self.lasso.mean_squares().sqrt() if self.problem.per_arm else None
        self.lasso.refit(self.penalty(self.lasso.rounds, self.problem), weights)

    def predict(self, offer: Offer) -> Tensor:
        """Each arm's expected reward, `[runs, arms]`."""
        return self.lasso.predict(offer.columns)

    def diagnostics(self) -> dict[str, Tensor]:
        figures = {"support": (self.lasso.norms > 0).sum(-1), "gap": self.lasso.gap}
        if self.problem.noise is not None:
            figures |= confidence_figures(self.lasso, self.problem.noise)
        return {f"lasso/{name}": values for name, values in figures.items()}
