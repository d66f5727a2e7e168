"""All of a bandit's state to a file's record and tensors, and back."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchbandits.bandit.catalogue.places import Places
from torchbandits.bandit.inputs.arms import Arms
from torchbandits.bandit.inputs.candidates import Candidates
from torchbandits.bandit.inputs.contexts import Context, ContextCodec
from torchbandits.bandit.inputs.examples import Example
from torchbandits.bandit.learning.features import Features
from torchbandits.bandit.learning.live import LivePolicy
from torchbandits.bandit.pending import Pending
from torchbandits.bandit.serving.server import Server
from torchbandits.bandit.settings import Settings
from torchbandits.bandit.storage import files
from torchbandits.bandit.storage.files import Contents
from torchbandits.bandit.storage.probes import check_names, check_probes, take_probes
from torchbandits.policies import Policy
from torchbandits.policies.catalogue import PolicyFactory, policy_factory
from torchbandits.randomness import UniformNumbers
from torchbandits.recipe import Recipe
from torchbandits.state import Tensors, prefixed, restore, stored, under

RANDOM = "random/_extra_state"
LATE_PROBES = 2  # remembered contexts that join the first one as probes


class State(NamedTuple):
    server: Server
    pending: Pending
    random: UniformNumbers
    rewards: int

    @property
    def live(self) -> LivePolicy:
        return self.server.live


def save_state(state: State, path: str | Path) -> None:
    files.write(path, pack_state(state))


def load_state(
    path: str | Path, maps: Any, factory: PolicyFactory | None, device: torch.device
) -> State:
    return unpack_state(files.read(path), maps, factory, device)


def pack_state(state: State) -> Contents:
    live, codec, candidates = state.live, ContextCodec(), state.live.features.candidates
    live.watch.check()
    learned, tensors = _pack_learned(state, codec) if live.features.started else (None, {})
    record = {
        "settings": live.settings.record(),
        "recipe": live.features.recipe.sections,
        "arms": live.arms.record(codec),
        "server": state.server.record(codec),
        "own_maps": candidates.names,
        "learned_inputs": {
            name: recipe.inputs if isinstance(recipe.inputs, str) else None
            for name, recipe in candidates.learned.items()
        },
        "default_maps": candidates.defaults,
        "removed_maps": candidates.removed,
        "pending": state.pending.record(codec),
        "rewards": state.rewards,
        "learner": learned,
    }
    return Contents(record, codec, tensors | {RANDOM: state.random.get_state()})


def unpack_state(
    contents: Contents, maps: Any, factory: PolicyFactory | None, device: torch.device
) -> State:
    record, codec, tensors = contents
    settings = Settings(**record["settings"])
    if (settings.policy is None) == (factory is None):
        advice = "pass it as policy=…" if factory is None else "leave out policy=…"
        raise ValueError(
            f"the bandit was saved with the policy {settings.policy or 'of a factory'}: {advice}"
        )
    shortlist = settings.shortlist
    arms = Places.for_shortlist(shortlist) if shortlist else Arms.restore(record["arms"], codec)
    features = Features(
        settings, device, arms, _candidates(record, maps), recipe=Recipe(record["recipe"])
    )
    live = LivePolicy(features, factory or policy_factory(str(settings.policy), settings.options))
    server = Server.restore(live, record.get("server"), codec)
    state = State(
        server, Pending(settings), UniformNumbers(settings.seed, "arms"), record["rewards"]
    )
    state.pending.restore(record["pending"], codec)
    state.random.set_state(tensors[RANDOM])
    if record["learner"] is not None:
        _unpack_learned(state, record["learner"], codec, tensors)
    return state


def _candidates(record: dict[str, Any], features: Any) -> Candidates:
    """The maps that were removed before saving may be passed again, and are left out."""
    given, removed = Candidates.of(features), tuple(record["removed_maps"])
    names, inputs = record["own_maps"], record.get("learned_inputs", {})
    for name in reversed(given.names):  # a learned map goes before the map that it reads
        given = given.without(name) if name in removed else given
    check_names(names, given.names)
    if other_kind := given.learned.keys() ^ inputs.keys():
        kind = "learned" if min(other_kind) in inputs else "fixed"
        raise ValueError(f"the map {min(other_kind)!r} was saved as a {kind} one")
    own = {name: given.own[name] for name in names if name not in inputs} | given.own
    learned = {name: given.learned[name] for name in inputs}
    return Candidates(own, record["default_maps"], removed, learned=learned).reading(inputs)


def _pack_learned(state: State, codec: ContextCodec) -> tuple[dict[str, Any], Tensors]:
    live, history, pipeline = state.live, state.live.history, state.live.features.pipeline
    kept = state.pending.valid_columns(live.version)
    record = {
        "first": codec.pack(live.features.first),
        "maps": pipeline.bank.names,
        "widths": pipeline.bank.widths.tolist(),
        "actions": pipeline.actions,
        "appended_at": live.features.appended_at,
        "policy": type(live.policy).__name__,
        "memory": [[codec.pack(context), *rest] for context, *rest in history.memory],
        "unreviewed": [[codec.pack(context), *rest] for context, *rest in history.unreviewed],
        "sample": list(map(codec.pack, history.sample)),
        "settled": history.settled,
        "recent": list(kept),
    }
    tensors = prefixed("policy/", stored(live.policy))
    tensors |= prefixed("maps/", pipeline.stored())
    tensors["probes"] = take_probes(live.features, _probed(live.features.first, live))
    if kept:
        tensors["recent"] = torch.from_numpy(np.array(list(kept.values())))
    return record, tensors


def _unpack_learned(
    state: State, record: dict[str, Any], codec: ContextCodec, tensors: Tensors
) -> None:
    def examples(key: str) -> list[Example]:
        return [Example(codec.unpack(context), *rest) for context, *rest in record.get(key, ())]

    live, history = state.live, state.live.history
    history.memory.extend(examples("memory"))
    history.unreviewed, history.settled = examples("unreviewed"), record.get("settled", True)
    history.sample = list(map(codec.unpack, record.get("sample", ())))
    features = live.features.start(codec.unpack(record["first"]))
    modules = features.candidates.modules
    check_names(record["maps"], modules)
    modules = {name: modules[name] for name in record["maps"]}
    pipeline = features.new_pipeline(modules, record.get("actions"))
    pipeline.restore(under("maps/", tensors))
    features = replace(features, pipeline=pipeline, appended_at=record.get("appended_at"))
    check_probes(features, _probed(features.first, live), tensors["probes"], record["widths"])
    live.adopt(features)
    _load_policy(live.policy, record["policy"], under("policy/", tensors))
    for row, id in enumerate(record["recent"]):
        state.pending.keep(id, tensors["recent"][row].numpy().copy(), live.version)


def _probed(first: Context, live: LivePolicy) -> list[Context]:
    return [first, *(example.context for example in list(live.history.memory)[-LATE_PROBES:])]


def _load_policy(policy: Policy, kind: str, state: Tensors) -> None:
    if (made := type(policy).__name__) != kind:
        raise ValueError(f"the bandit was saved with a policy of class {kind}, not {made}")
    try:
        restore(policy, state)
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"the saved state does not fit the policy: {cause:.300}") from None
