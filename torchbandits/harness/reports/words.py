"""What a paper would call each job's policy and problem."""

from collections import defaultdict
from collections.abc import Collection

from torchbandits.harness.reports.results import Problems, Result, is_of_problem, varying_keys
from torchbandits.harness.sweeps.names import SELF_EXPLAINING, rounded, short_keys, short_value

POLICIES = {
    "alexp": "ALEXP",
    "alexp_paper": "ALEXP as printed",
    "corral": "Corral",
    "ed2rb": "ED²RB",
    "epsilon_greedy": "Neural ε-greedy",
    "equal": "Equal weights",
    "etc": "Explore, then commit",
    "ets": "Explore, then select",
    "evidence": "Evidence weights",
    "glm_ucb": "GLM-UCB",
    "gloc": "GLOC",
    "greedy": "Greedy",
    "log_ucb": "LogUCB",
    "naive": "UCB on all maps",
    "neural_linear": "Neural-linear",
    "neural_ts": "NeuralTS",
    "neural_ucb": "NeuralUCB",
    "ofu_ecolog": "OFU-ECOLog",
    "ofulog_r": "OFULog-r",
    "ol2m": "OL2M",
    "oracle": "UCB on the true map",
    "squarecb": "SquareCB",
    "stacking": "Stacking",
    "thompson": "Thompson sampling",
    "ts_ecolog": "TS-ECOLog",
    "ucb": "UCB",
    "uniform": "Uniform",
}
KEYS = {
    "policy.uniform_rate.power": "decay of γ",
    "env.norm": "‖θ*‖",
    "env.dim": "dimension",
}


class Words:
    """Names only what differs: among the problems, or among the jobs of one policy."""

    def __init__(self, problems: Problems) -> None:
        self.results = [result for jobs in problems.values() for result in jobs.values()]
        self.swept = varying_keys([result.typed for result in self.results])
        self._short = short_keys(self.swept)
        by_policy = defaultdict(list)
        for result in self.results:
            by_policy[result.policy].append(result.typed)
        self._of_policy = {policy: varying_keys(typed) for policy, typed in by_policy.items()}
        self._values = {
            key: {result.typed[key] for result in self.results if key in result.typed}
            for key in self.swept
        }
        labelled = [pair for jobs in problems.values() for pair in jobs.items()]
        self.policies = _distinct({label: self.policy(result) for label, result in labelled})
        self.problems = _distinct(
            {label: self.problem(next(iter(jobs.values()))) for label, jobs in problems.items()}
        )

    def policy(self, result: Result, without: Collection[str] = ()) -> str:
        keys = [key for key in self._of_policy[result.policy] if not is_of_problem(key)]
        name = POLICIES.get(result.policy, result.policy)
        return ", ".join([name, *self._settings(result, keys, without)])

    def problem(self, result: Result, without: Collection[str] = ()) -> str:
        return ", ".join(self._settings(result, list(filter(is_of_problem, self.swept)), without))

    def key(self, key: str) -> str:
        return KEYS.get(key, self._short[key].replace(".", " ").replace("_", " "))

    def _settings(self, result: Result, keys: list[str], without: Collection[str]) -> list[str]:
        typed, phrases = result.typed, []
        for key in (key for key in keys if key in typed and key not in without):
            value = rounded(short_value(typed[key], self._values[key]))
            phrases.append(value if key in SELF_EXPLAINING else f"{self.key(key)} = {value}")
        return phrases


def _distinct(words: dict[str, str]) -> dict[str, str]:
    """Labels that would get the same words stay as they are."""
    said = list(words.values())
    return {label: text if said.count(text) == 1 else label for label, text in words.items()}
