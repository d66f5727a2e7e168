"""What a paper would call each job and problem, and the colour and marker of each policy."""

import zlib
from collections import Counter
from collections.abc import Collection, Mapping

from torchbandits.harness.escape import natural_order
from torchbandits.harness.reports.results import Result, grouped, is_of_problem
from torchbandits.harness.reports.sheets import Style, plain_text
from torchbandits.harness.sweeps import SELF_EXPLAINING, rounded, short_keys, short_value, varying

# Black, and the ten colours of Petroff (2021), who chose them to differ for colour-blind readers.
# Policies that share a colour are seldom compared, and have different markers.
PALETTE = {
    "#000000": {"oracle": "UCB on the true map", "greedy": "Greedy"},
    "#3f90da": {"alexp": "ALEXP", "ofu_ecolog": "OFU-ECOLog"},
    "#ffa90e": {"evidence": "Evidence weights", "log_ucb": "LogUCB"},
    "#bd1f01": {"stacking": "Stacking", "glm_ucb": "GLM-UCB"},
    "#94a4a2": {"naive": "UCB on all maps", "ol2m": "OL2M", "epsilon_greedy": "Neural ε-greedy"},
    "#832db6": {"corral": "Corral", "ofulog_r": "OFULog-r", "neural_ucb": "NeuralUCB"},
    "#a96b59": {"etc": "Explore, then commit", "gloc": "GLOC", "neural_ts": "NeuralTS"},
    "#e76300": {
        "alexp_paper": "ALEXP as printed",
        "squarecb": "SquareCB",
        "thompson": "Thompson sampling",
    },
    "#b9ac70": {
        "ets": "Explore, then select",
        "neural_linear": "Neural-linear",
        "uniform": "Uniform",
    },
    "#717581": {"equal": "Equal weights", "ucb": "UCB"},
    "#92dadd": {"ed2rb": "ED²RB", "ts_ecolog": "TS-ECOLog"},
}
POLICIES = {policy: words for named in PALETTE.values() for policy, words in named.items()}
MARKERS, USERS_MARKERS = "os^Dv<>", "*PXhpd"
DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (9, 2), (4, 1.2, 1, 1.2, 1, 1.2), (2, 3))
KEYS = {
    "policy.uniform_rate.power": "decay of γ",
    "env.norm": "‖θ*‖",
    "env.dim": "dimension",
    "delay": "delay in rounds",
    "batch": "rounds in a batch",
}


class Captions:
    """Names only what differs: among the problems, or among the jobs of one policy.

    `names` holds the user's own for a policy, or for the label of a job or a problem.
    `policies` and `problems` give the words for each of those labels.
    """

    def __init__(self, results: list[Result], names: Mapping[str, str]) -> None:
        self.names, self.swept = dict(names), varying([job.typed for job in results])
        self._short = short_keys(self.swept)
        by_policy = grouped(results, lambda job: job.policy).items()
        self._of_policy = {name: varying([job.typed for job in jobs]) for name, jobs in by_policy}
        of_jobs = {label: name for label, name in names.items() if label not in self._of_policy}
        self.policies = _distinct({job.label: self.policy(job) for job in results}) | of_jobs
        self.problems = _distinct({job.problem: self.problem(job) for job in results}) | self.names

    def label(self, label: str) -> str:
        """That of a job or a problem, with the user's name for it or for its policy."""
        policy, space, settings = label.partition(" ")
        return self.names.get(label, self.names.get(policy, policy) + space + settings)

    def policy(self, job: Result, without: Collection[str] = ()) -> str:
        keys = [key for key in self._of_policy[job.policy] if not is_of_problem(key)]
        name = (POLICIES | self.names).get(job.policy, job.policy)
        return ", ".join([name, *self._settings(job, keys, without)])

    def problem(self, job: Result, without: Collection[str] = ()) -> str:
        return ", ".join(self._settings(job, list(filter(is_of_problem, self.swept)), without))

    def key(self, key: str) -> str:
        return KEYS.get(key, self._short[key].replace(".", " ").replace("_", " "))

    def _settings(self, job: Result, keys: list[str], without: Collection[str]) -> list[str]:
        phrases = []
        for key in (key for key in keys if key in job.typed and key not in without):
            value = rounded(short_value(job.typed[key], self.swept[key]))
            phrases.append(value if key in SELF_EXPLAINING else f"{self.key(key)} = {value}")
        return phrases


def _distinct(words: dict[str, str]) -> dict[str, str]:
    """Labels that would get the same words stay as they are."""
    said = Counter(words.values())
    return {label: text if said[text] == 1 else label for label, text in words.items()}


def line_styles(policies: Mapping[str, str]) -> dict[str, Style]:
    """`policies` gives the policy of each line's label. The result is in the legend's order."""
    looks: dict[str, Style] = {
        policy: {"color": colour, "marker": MARKERS[(row + 2 * column) % len(MARKERS)]}
        for row, (colour, named) in enumerate(PALETTE.items())
        for column, policy in enumerate(named)
    }
    for number, policy in enumerate(sorted(set(policies.values()) - set(looks))):
        # The colour of a user's policy follows from its name alone.
        colour = list(PALETTE)[zlib.crc32(policy.encode(errors="replace")) % len(PALETTE)]
        marker = USERS_MARKERS[number % len(USERS_MARKERS)]
        looks[policy] = {"color": colour, "marker": marker, "mfc": "white", "markersize": 6}
    styles, settings = {}, Counter[str]()
    for label in sorted(policies, key=natural_order):
        policy = policies[label]
        dashes = DASHES[settings[policy] % len(DASHES)]
        styles[label] = looks[policy] | {"linestyle": (0, dashes) if dashes else "-"}
        styles[label] |= {"label": plain_text(label)}
        settings[policy] += 1
    return styles
