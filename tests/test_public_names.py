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
# These modules have no `__all__`. Users' environments and policies call their classes' methods.
PARTS = {
    ".problem": ["Layout", "Offer", "Problem"],
    ".randomness": ["Randomness", "seeded_generator"],
}


def arguments(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


def members(name, value):
    found = inspect.getmembers(value)
    return {f"{name}.{key}": arguments(item) for key, item in found if not key.startswith("_")}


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
    names |= members("torchbandits.Bandit", torchbandits.Bandit)
    for suffix, parts in PARTS.items():
        module = importlib.import_module(f"torchbandits{suffix}")
        for part in parts:
            name, value = f"{module.__name__}.{part}", getattr(module, part)
            names |= {name: arguments(value)} | members(name, value)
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
    assert not {"sqlalchemy", "sqlite3", "psycopg"} & set(loaded)
