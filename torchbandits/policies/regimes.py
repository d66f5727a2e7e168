"""The defaults for each kind of problem. What is known of the rewards selects one row."""

from dataclasses import dataclass, replace

from torchbandits.editions import FIRST_EDITION
from torchbandits.problem import Problem


@dataclass(frozen=True)
class Regime:
    name: str
    logistic: bool = False  # agents are ECOLog and not ridge, and the lasso has the log loss
    known_noise: bool = False
    prepares_features: bool = True  # off where a bound on θ* refers to the features as they are
    prior_variance: float | None = 10.0  # of ridge agents; None is S²/width, so that E‖θ‖² = S²
    bonus: float = 0.3  # β of a ridge agent's UCB rule
    thompson_scale: float = 0.1  # of a ridge agent's draws
    refit_growth: float = 1.15  # ALEXP's, as are the next three
    learning_rate: tuple[float, float] = (3, 0.5)  # the scale and the power of η_t
    optimism: float = 0.0  # changing contexts explore by themselves
    optimism_rule: str = "joint"


DATA = Regime("data")
BOUNDED = Regime("bounded", prepares_features=False, optimism=2.5)
LOGISTIC = replace(BOUNDED, name="logistic", logistic=True)
KNOWN_NOISE = Regime(
    "known noise",
    known_noise=True,
    prior_variance=None,
    bonus=2.0,
    thompson_scale=1.0,
    refit_growth=1.0,
    learning_rate=(10, 0),
)
LINEAR_GAUSSIAN = replace(
    KNOWN_NOISE, name="linear Gaussian", prepares_features=False, optimism=2.5
)


def regime_for(reward: str, noise: float | None, norm_bound: float | None) -> Regime:
    if noise is not None:
        return KNOWN_NOISE if norm_bound is None else LINEAR_GAUSSIAN
    if norm_bound is not None:
        return LOGISTIC if reward == "binary" else BOUNDED
    return DATA


def regime_of(problem: Problem) -> Regime:
    """The problem's row, with ridge's constants adjusted to what is known of the arms."""
    regime = regime_for(problem.reward, problem.noise, problem.norm_bound)
    if regime in (LINEAR_GAUSSIAN, LOGISTIC) and not problem.per_arm:
        regime = _with_trusted_likelihoods(regime, problem.edition)
    if regime.known_noise:
        return regime
    if problem.prior_mean is not None:  # described arms start near their answers
        return replace(regime, prior_variance=1.0, bonus=0.1)
    if problem.exclusive:  # each success lowers the variances of all arms
        return replace(regime, bonus=0.5)
    return regime


def _with_trusted_likelihoods(regime: Regime, edition: int) -> Regime:
    """The agents' bounds then keep ALEXP from sticking, so its weights can move quickly."""
    if edition == FIRST_EDITION:
        return regime
    return replace(regime, learning_rate=(30, 0), optimism=2.0, optimism_rule="shortfall")
