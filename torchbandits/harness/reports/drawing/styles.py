"""A policy has one colour and one marker in every report, and each of its settings a line style."""

import zlib
from collections import Counter
from typing import Any

from torchbandits.harness.boards.pictures import plain_text
from torchbandits.harness.reports.results import natural_order

Style = dict[str, Any]

# Black, and the ten colours of Petroff (2021), who chose them to differ for colour-blind readers.
# Policies that share a colour are seldom compared, and have different markers.
COLOURS = {
    "#000000": ("oracle", "greedy"),
    "#3f90da": ("alexp", "ofu_ecolog"),
    "#ffa90e": ("evidence", "log_ucb"),
    "#bd1f01": ("stacking", "glm_ucb"),
    "#94a4a2": ("naive", "ol2m", "epsilon_greedy"),
    "#832db6": ("corral", "ofulog_r", "neural_ucb"),
    "#a96b59": ("etc", "gloc", "neural_ts"),
    "#e76300": ("alexp_paper", "squarecb", "thompson"),
    "#b9ac70": ("ets", "neural_linear", "uniform"),
    "#717581": ("equal", "ucb"),
    "#92dadd": ("ed2rb", "ts_ecolog"),
}
MARKERS = "os^Dv<>"
USERS_MARKERS = "*PXhpd"
DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (9, 2), (4, 1.2, 1, 1.2, 1, 1.2), (2, 3))

_KNOWN = {
    policy: {"color": colour, "marker": MARKERS[(row + 2 * column) % len(MARKERS)]}
    for row, (colour, policies) in enumerate(COLOURS.items())
    for column, policy in enumerate(policies)
}


def line_styles(policies: dict[str, str]) -> dict[str, Style]:
    """`policies` gives the policy of each line's label. The result is in the legend's order."""
    users = sorted(set(policies.values()) - set(_KNOWN))
    styles, settings = {}, Counter[str]()
    for label in sorted(policies, key=natural_order):
        policy = policies[label]
        look = _KNOWN.get(policy) or _users_look(policy, users.index(policy))
        dashes = DASHES[settings[policy] % len(DASHES)]
        styles[label] = look | {"linestyle": (0, dashes) if dashes else "-"}
        styles[label]["label"] = plain_text(label)
        settings[policy] += 1
    return styles


def _users_look(policy: str, number: int) -> Style:
    """The colour follows from the name alone."""
    colour = list(COLOURS)[zlib.crc32(policy.encode(errors="replace")) % len(COLOURS)]
    marker = USERS_MARKERS[number % len(USERS_MARKERS)]
    return {"color": colour, "marker": marker, "markerfacecolor": "white", "markersize": 6}
