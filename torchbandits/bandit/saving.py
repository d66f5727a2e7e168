"""All of a bandit's state to a file's record and tensors, and back."""

from pathlib import Path
from typing import Any

import torch

from torchbandits.bandit import storage
from torchbandits.bandit.arms import Arms
from torchbandits.bandit.candidates import Candidates
from torchbandits.bandit.catalogue import PolicyFactory, policy_factory
from torchbandits.bandit.contexts import Context, Packing
from torchbandits.bandit.desk import Desk
from torchbandits.bandit.examples import Example
from torchbandits.bandit.learner import Learner
from torchbandits.bandit.maps import Maps
from torchbandits.bandit.probes import check_names, check_probes, take_probes
from torchbandits.bandit.settings import Settings
from torchbandits.bandit.storage import Tensors, prefixed, under

LATE_PROBES = 2  # remembered contexts that join the first one as probes


def save_desk(desk: Desk, path: str | Path) -> None:
    packing, candidates = Packing(), desk.candidates
    learned, tensors = (None, {}) if desk.learner is None else _pack_learner(desk.learner, packing)
    record = {
        "settings": desk.settings.record(),
        "arms": desk.arms.record(packing),
        "own_maps": list(candidates.own),
        "default_maps": candidates.defaults,
        "removed_maps": candidates.removed,
        "pending": desk.pending.record(packing),
        "rewards": desk.reports.step,
        "learner": learned,
    }
    storage.write(path, record, packing, tensors | prefixed("random/", desk.random.state_dict()))


def load_desk(
    path: str | Path, features: Any, factory: PolicyFactory | None, device: torch.device
) -> Desk:
    record, packing, tensors = storage.read(path)
    settings = Settings(**record["settings"])
    if (settings.policy is None) == (factory is None):
        advice = "pass it as policy=…" if factory is None else "leave out policy=…"
        raise ValueError(
            f"{path} was saved with the policy {settings.policy or 'of a factory'}: {advice}"
        )
    candidates, arms = _candidates(record, features), Arms.restore(record["arms"], packing)
    desk = Desk(settings, policy_factory(settings, factory), candidates, arms, device)
    desk.pending.restore(record["pending"], packing)
    desk.random.load_state_dict(under("random/", tensors))
    desk.reports.step = record["rewards"]
    if record["learner"] is not None:
        desk.learner = _unpack_learner(desk, record["learner"], packing, tensors)
    return desk


def _candidates(record: dict[str, Any], features: Any) -> Candidates:
    """The maps that were removed before saving may be passed again, and are left out."""
    given, removed = Candidates.of(features), tuple(record["removed_maps"])
    own = {name: module for name, module in given.own.items() if name not in removed}
    check_names(record["own_maps"], own)
    own = {name: own[name] for name in record["own_maps"]}
    return Candidates(own, record["default_maps"], removed)


def _pack_learner(learner: Learner, packing: Packing) -> tuple[dict[str, Any], Tensors]:
    maps = learner.maps
    record = {
        "first": packing.pack(maps.first),
        "maps": maps.bank.names,
        "widths": maps.bank.widths.tolist(),
        "policy": type(learner.policy).__name__,
        "memory": [[packing.pack(context), *rest] for context, *rest in learner.memory],
        "recent": list(learner.recent),
    }
    tensors = prefixed("policy/", learner.policy.state_dict()) | prefixed("maps/", maps.state())
    tensors["probes"] = take_probes(maps, _probed(maps, list(learner.memory)), learner.arms)
    if learner.recent:
        tensors["recent"] = torch.cat(list(learner.recent.values()))
    return record, tensors


def _unpack_learner(
    desk: Desk, record: dict[str, Any], packing: Packing, tensors: Tensors
) -> Learner:
    settings, arms, device = desk.settings, desk.arms, desk.device
    first = packing.unpack(record["first"])
    memory = [Example(packing.unpack(context), *rest) for context, *rest in record["memory"]]
    modules = desk.candidates.modules(first, arms, settings)
    check_names(record["maps"], modules)
    maps = Maps({name: modules[name] for name in record["maps"]}, first, settings, device)
    maps.restore(under("maps/", tensors))
    check_probes(maps, _probed(maps, memory), arms, tensors["probes"], record["widths"])
    learner = Learner(settings, desk.make, maps, arms)
    _load_policy(learner, record["policy"], under("policy/", tensors))
    learner.memory.extend(memory)
    for row, id in enumerate(record["recent"]):
        learner.keep(id, tensors["recent"][row, None].to(device, copy=True))
    return learner


def _probed(maps: Maps, memory: list[Example]) -> list[Context]:
    return [maps.first, *(example.context for example in memory[-LATE_PROBES:])]


def _load_policy(learner: Learner, kind: str, state: Tensors) -> None:
    if (made := type(learner.policy).__name__) != kind:
        raise ValueError(f"the bandit was saved with a policy of class {kind}, not {made}")
    try:
        learner.policy.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"the saved state does not fit the policy: {cause:.300}") from None
