"""Users' programs rely on these names, arguments and config keys. Add to them, and remove none."""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import yaml

import torchbandits

CONF = Path(__file__).parents[1] / "conf"
PINNED = Path(__file__).with_name("public_names.yaml")
MODULES = [
    "",
    ".data",
    ".environments",
    ".estimators",
    ".evaluation",
    ".features",
    ".policies",
    ".policies.logistic",
    ".policies.selection",
]


def arguments(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


def keys(config, prefix=""):
    for key, value in config.items():
        if key not in ("defaults", "hydra") and not key.startswith("_"):
            yield prefix + key
            if isinstance(value, dict):
                yield from keys(value, f"{prefix}{key}.")


def public_names():
    """Each name's arguments, and each config's keys."""
    names = {}
    for suffix in MODULES:
        module = importlib.import_module(f"torchbandits{suffix}")
        names |= {f"{module.__name__}.{n}": arguments(getattr(module, n)) for n in module.__all__}
    for name, method in inspect.getmembers(torchbandits.Bandit):
        if not name.startswith("_"):
            names[f"torchbandits.Bandit.{name}"] = arguments(method)
    for path in sorted(CONF.rglob("*.yaml")):
        config = yaml.safe_load(path.read_text(encoding="utf-8")) or {}
        names[path.relative_to(CONF).as_posix()] = list(keys(config))
    return names


def test_nothing_public_is_gone():
    current = public_names()
    for name, pinned in yaml.safe_load(PINNED.read_text(encoding="utf-8")).items():
        assert name in current
        if name.endswith(".yaml"):
            assert set(pinned) <= set(current[name]), name
        else:
            assert [argument for argument in current[name] if argument in pinned] == pinned, name


def test_an_application_loads_no_framework():
    program = "import sys; from torchbandits import Bandit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "torchbandits.bandit" in loaded
    assert not {"lightning", "hydra", "transformers", "sentence_transformers"} & set(loaded)
