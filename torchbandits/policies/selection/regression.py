"""The group lasso as the selectors use it: over all maps, with weights and a penalty schedule."""

from torch import Tensor, nn

from torchbandits.estimators.lasso import OnlineGroupLasso
from torchbandits.policies.selection.schedules import Decay, Schedule, TheoremPenalty
from torchbandits.problem import Offer, Problem


class RewardModel(nn.Module):
    """θ̂_t, fitted to every reward so far on all maps side by side."""

    def __init__(self, problem: Problem, penalty: Schedule | None, tol: float = 1e-4) -> None:
        super().__init__()
        self.problem = problem
        logistic = problem.reward == "binary" and problem.norm_bound is not None
        self.penalty = penalty or (Decay(0.03) if problem.per_arm else TheoremPenalty(0.036))
        self.lasso = OnlineGroupLasso(
            problem.layout,
            problem.runs,
            arms=problem.arms if problem.per_arm else None,
            loss="logistic" if logistic else "squared",
            tol=tol,
            dtype=problem.dtype,
        )

    def append(self, offer: Offer, arm: Tensor, reward: Tensor) -> None:
        self.lasso.append(offer.played(arm), reward, arm if self.problem.per_arm else None)

    def refit(self, t: int) -> None:
        self.lasso.refit(self.penalty(t, self.problem), None)

    def predict(self, offer: Offer) -> Tensor:
        """Each arm's expected reward, `[runs, arms]`."""
        return self.lasso.predict(offer.columns).to(offer.columns.dtype)

    def diagnostics(self) -> dict[str, Tensor]:
        return {"lasso/support": (self.lasso.norms > 0).sum(-1), "lasso/gap": self.lasso.gap}
