"""The library's messages in the words of the command line.

The library names an argument or a class as Python does, between backticks: "set `header=False`".
A command prints that as the override to type: "set env.header=false".
"""

import re
from pathlib import Path

import yaml

from torchbandits.harness.configs import config_path

TOP_LEVEL = ("policy", "device")
# Names whose counterpart is neither a key nor an environment.
OTHER_NAMES = {
    "rank_maps": "torchbandits-rank",
    "compile_rounds": "compile=true",
    "features=random_maps()": "features=random",
    "features=text_maps()": "features=text",
    "map=NAME": "policy.map=NAME",
    "Oracle": "policy=oracle",
}

# Users' text is shown between quotes, and is matched first so that it stays as it is.
_QUOTED_OR_NAME = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")|`([^`]+)`""")


def in_command_words(message: str, section: str) -> str:
    """`section` is the part of the config that holds the data's keys: `env` or `log`."""
    return _QUOTED_OR_NAME.sub(
        lambda found: found[0] if found[1] is None else _override(found[1], section), message
    )


def _override(code: str, section: str) -> str:
    """Code that is not the library's, as in another package's message, keeps its backticks."""
    conf, (name, equals, value) = Path(config_path()), code.partition("=")
    environments = {path.stem: _read(path) for path in sorted(conf.glob("env/*.yaml"))}
    by_class = {node["_target_"].rpartition(".")[2]: key for key, node in environments.items()}
    nodes = environments.values() if section == "env" else [_read(conf / "rank.yaml")[section]]
    if code in OTHER_NAMES:
        return OTHER_NAMES[code]
    if code in by_class:
        return f"env={by_class[code]}"
    if name not in TOP_LEVEL and not any(name in node for node in nodes):
        return f"`{code}`"
    key = name if name in TOP_LEVEL else f"{section}.{name}"
    value = value.lower() if value in ("True", "False") else value.strip('"')
    # An unquoted comma would ask Hydra for a sweep.
    return f"\"{key}=','\"" if value == "," else f"{key}{equals}{value}"


def _read(path: Path) -> dict:
    return yaml.safe_load(path.read_text(encoding="utf-8"))
