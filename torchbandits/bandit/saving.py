"""All of a bandit's state as named fields and tensors, and back. `docs/formats.md` lists them."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.catalogue.catalogue import Catalogue, Shortlist
from torchbandits.bandit.files import Contents, to_bytes
from torchbandits.bandit.learner import EveryArm, Learner, Source
from torchbandits.bandit.maps import Maps
from torchbandits.bandit.model import Example, Features, History, Model
from torchbandits.bandit.pending import Ticket
from torchbandits.bandit.settings import Settings
from torchbandits.bandit.spending import Spending
from torchbandits.data.codec import Context, ContextCodec
from torchbandits.policies.catalogue import PolicyFactory, policy_factory
from torchbandits.recipe import Recipe
from torchbandits.state import Tensors, prefixed, restore, stored, under

LATE_PROBES = 2  # remembered contexts that join the first one as probes
TOLERANCE = 0.01  # of the probes' length, which leaves room for another device's rounding

Record = dict[str, Any]


def pack(learner: Learner) -> Contents:
    record, codec, tensors = _pack_state(learner)
    tickets, offers = learner.pending.tickets(), dict[Any, int]()  # most tickets share one offer
    record["tickets"] = [
        {"id": each.id, "time": each.time, "serial": each.serial}
        | each.record(codec)
        | {"offered": offers.setdefault(each.offered, len(offers))}
        for each in tickets
    ]
    # Maps round otherwise in a batch, so these could not be computed again to the last bit.
    stamp = None if learner.settings.shortlist else learner.source.model.features.stamp
    if kept := [ticket for ticket in tickets if ticket.kept and ticket.kept[0] is stamp]:
        tensors["kept"] = torch.from_numpy(np.array([ticket.kept[1] for ticket in kept]))
    return Contents(record | {"offers": list(offers), "kept": [t.id for t in kept]}, codec, tensors)


def snapshot(learner: Learner) -> bytes:
    """For a store, whose journal holds the tickets. It has only their `serials`, by id."""
    record, codec, tensors = _pack_state(learner)
    record["serials"] = {ticket.id: ticket.serial for ticket in learner.pending.tickets()}
    return to_bytes(Contents(record | {"offers": [], "tickets": [], "kept": []}, codec, tensors))


def _pack_state(learner: Learner) -> Contents:
    source, model, codec = learner.source, learner.source.model, ContextCodec()
    maps, is_catalogue = model.features.maps, isinstance(learner.source, Catalogue)
    model.watch.check()
    learned, tensors = _pack_model(model, codec) if model.features.started else (None, {})
    record: Record = {
        "settings": learner.settings.record(),
        "recipe": model.features.recipe.sections,
        "maps": {
            "own": maps.names,
            "learned_inputs": {
                name: each.inputs if isinstance(each.inputs, str) else None
                for name, each in maps.learned.items()
            },
            "defaults": maps.defaults,
            "removed": maps.removed,
        },
        "arms": None if is_catalogue else model.features.arms.record(codec),
        "catalogue": source.record(codec) if isinstance(source, Catalogue) else None,
        "spending": learner.spending and learner.spending.record(),
        "model": learned,
        "pending": learner.pending.record(),
    }
    return Contents(record, codec, tensors | {"random": learner.random.get_state()})


def unpack(
    contents: Contents,
    maps: Any,
    factory: PolicyFactory | None,
    device: torch.device,
    tickets: Sequence[Ticket] = (),
) -> Learner:
    """`tickets` are those that a snapshot has left out."""
    record, codec, tensors = contents
    settings = Settings(**record["settings"])
    if (settings.policy is None) == (factory is None):
        advice = "pass it as policy=…" if factory is None else "leave out policy=…"
        raise ValueError(
            f"the bandit was saved with the policy {settings.policy or 'of a factory'}: {advice}"
        )
    size = settings.shortlist
    arms = Shortlist.of_size(size) if size else Arms.restore(record["arms"], codec)
    features = Features(
        settings, device, arms, _maps(record["maps"], maps), recipe=Recipe(record["recipe"])
    )
    make = factory or policy_factory(str(settings.policy), settings.options)
    model = Model(features, make, History.new(settings.memory))
    source: Source = (
        Catalogue.empty(model).restored(record["catalogue"], codec) if size else EveryArm(model)
    )
    if record["model"] is not None:
        source.model = _unpack_model(source.model, record["model"], codec, tensors)
    learner = Learner(source, None if settings.budget is None else Spending(settings.budget, False))
    if learner.spending is not None:
        learner.spending.restore(record["spending"])
    offers = [each if isinstance(each, int) else tuple(each) for each in record["offers"]]
    own = (each | {"offered": offers[each["offered"]]} for each in record["tickets"])
    tickets = [*tickets, *(Ticket.of(each, codec, arms.names) for each in own)]
    learner.pending.restore(record["pending"], tickets)
    learner.random.set_state(tensors["random"])
    by_id = {ticket.id: ticket for ticket in tickets}
    for row, id in enumerate(record["kept"] if not size else ()):
        by_id[id].kept = source.model.features.stamp, tensors["kept"][row].numpy().copy()
        learner.pending.recent.append(by_id[id])
    return learner


def _maps(record: dict[str, Any], features: Any) -> Maps:
    """The maps that were removed before saving may be passed again, and are left out."""
    if isinstance(features, Maps):
        return features
    given, removed = Maps.of(features), tuple(record["removed"])
    names, inputs = record["own"], record["learned_inputs"]
    for name in reversed(given.names):  # a learned map goes before the map that it reads
        given = given.without(name) if name in removed else given
    _check_names(names, given.names)
    if other_kind := given.learned.keys() ^ inputs.keys():
        kind = "learned" if min(other_kind) in inputs else "fixed"
        raise ValueError(f"the map {min(other_kind)!r} was saved as a {kind} one")
    own = {name: given.own[name] for name in names if name not in inputs} | given.own
    learned = {name: given.learned[name] for name in inputs}
    return Maps(own, record["defaults"], removed, learned=learned).reading(inputs)


def _pack_model(model: Model, codec: ContextCodec) -> tuple[Record, Tensors]:
    features, history, pipeline = model.features, model.history, model.features.pipeline
    record = {
        "first": codec.pack(features.first),
        "maps": pipeline.bank.names,
        "widths": pipeline.bank.widths.tolist(),
        "actions": pipeline.actions,
        "appended_at": features.appended_at,
        "policy": type(model.policy).__name__,
        "memory": [example.packed(codec) for example in history.memory],
        "unreviewed": [example.packed(codec) for example in history.unreviewed],
        "sample": list(map(codec.pack, history.sample)),
        "settled": history.settled,
    }
    tensors = prefixed("policy/", stored(model.policy)) | prefixed("pipeline/", pipeline.stored())
    if model.fallback is not None:
        tensors |= prefixed("fallback/", stored(model.fallback))
    return record, tensors | {"probes": _take_probes(features, _probed(features, history))}


def _unpack_model(model: Model, record: Record, codec: ContextCodec, tensors: Tensors) -> Model:
    memory, unreviewed = (
        [Example.unpacked(each, codec) for each in record[key]] for key in ("memory", "unreviewed")
    )
    sample, features = list(map(codec.unpack, record["sample"])), model.features
    history = History(
        deque(memory, features.settings.memory), unreviewed, record["settled"], sample
    )
    features = features.start(codec.unpack(record["first"]))
    modules = features.maps.modules
    _check_names(record["maps"], modules)
    pipeline = features.new_pipeline(
        {name: modules[name] for name in record["maps"]}, record["actions"]
    )
    pipeline.restore(under("pipeline/", tensors))
    features = replace(features, pipeline=pipeline, appended_at=record["appended_at"])
    _check_probes(features, _probed(features, history), tensors["probes"], record["widths"])
    model = replace(model.on(features), history=history)
    if (made := type(model.policy).__name__) != record["policy"]:
        raise ValueError(
            f"the bandit was saved with a policy of class {record['policy']}, not {made}"
        )
    try:
        restore(model.policy, under("policy/", tensors))
        if fallback := under("fallback/", tensors):
            model.fallback = model.on(features).policy
            restore(model.fallback, fallback)
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"the saved state does not fit the policy: {cause:.300}") from None
    return model


def _probed(features: Features, history: History) -> list[Context]:
    return [features.first, *(each.context for each in list(history.memory)[-LATE_PROBES:])]


def _take_probes(features: Features, contexts: Sequence[Context]) -> Tensor:
    """Modules are code, so a file knows them by their features of a few contexts.

    `[contexts, columns]`, with NaN where a map is random and does not repeat itself.
    """
    once, again = (_columns(features, contexts) for _ in range(2))
    return once.where(torch.isclose(once, again, atol=1e-5), torch.nan)


def _check_names(saved: Collection[str], given: Collection[str]) -> None:
    for name in saved:
        if name not in given:
            raise ValueError(f"the bandit was saved with the map {name!r}: pass it in features=…")
    for name in given:
        if name not in saved:
            raise ValueError(
                f"the bandit was saved without the map {name!r}: load it first, then use add_map"
            )


def _check_probes(
    features: Features, contexts: Sequence[Context], saved: Tensor, widths: Sequence[int]
) -> None:
    try:
        found = _columns(features, contexts)
    except ValueError as error:
        raise ValueError(f"these are not the maps that were saved: {error}") from error
    start, bank = 0, features.pipeline.bank
    for name, width, now in zip(bank.names, widths, bank.widths.tolist(), strict=True):
        old, new = saved[:, start : start + width], found[:, start : start + now]
        if now != width or (old - new).nan_to_num(0).norm() > TOLERANCE * old.nan_to_num(0).norm():
            cause = "it gives other features" if now == width else "its width differs"
            raise ValueError(f"the map {name!r} is not the one that was saved: {cause}")
        start += width


def _columns(features: Features, contexts: Sequence[Context]) -> Tensor:
    return torch.stack([torch.from_numpy(features.columns([each])[0, 0]) for each in contexts])
