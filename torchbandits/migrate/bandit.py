"""A saved bandit of format 1 or 2, as format 3."""

import math
from typing import Any

import numpy as np

from torchbandits.data.codec import ContextCodec
from torchbandits.migrate.old import Old
from torchbandits.migrate.pipeline import pipeline_state
from torchbandits.migrate.policies import policy_state
from torchbandits.state import Tensors, prefixed, under

Record = dict[str, Any]

OLD_MAX_PENDING = 100_000  # the default, which a file cannot tell from a choice
TICKET = "id context arm propensity offered time slate slot features cost offer_size"
EXAMPLE = "context arm reward slot record"


def saved_bandit(
    format: int, record: Record, codec: ContextCodec, tensors: Tensors
) -> tuple[Record, Tensors]:
    """Arrays that are converted are added to `codec`."""
    settings, learned = dict(record["settings"]), record["learner"] or {}
    old = Old(format, settings.pop("edition", 1), learned.get("policy", ""), settings)
    old.maps, old.widths, old.record = learned.get("maps", []), learned.get("widths", []), record
    converted = {"random": tensors["random/_extra_state"]}
    converted |= prefixed("pipeline/", pipeline_state(old, under("maps/", tensors)))
    converted |= prefixed("policy/", policy_state(old, under("policy/", tensors)))
    converted |= {new: tensors[key] for key, new in _RENAMED.items() if key in tensors}
    if settings["max_pending"] == OLD_MAX_PENDING:
        settings["max_pending"] = None
    server = record.get("server") or {}
    return {
        "settings": {"preparation": None, "shortlist": 0, "budget": None} | settings,
        "recipe": old.recipe,
        "maps": {
            "own": record["own_maps"],
            "learned_inputs": record.get("learned_inputs", {}),
            "defaults": record["default_maps"],
            "removed": record["removed_maps"],
        },
        "arms": _named("names descriptions features", record["arms"]) or None,
        "catalogue": server.get("catalogue") and _catalogue(server["catalogue"], codec),
        "spending": server.get("spending") and _spending(server["spending"], codec),
        "model": _model(learned) if learned else None,
        **_pending(record, learned),
    }, converted


_RENAMED = {"probes": "probes", "recent": "kept"}


def plain_numbers(packed: Record, blob: Any) -> Record:
    """A module's small arrays, from their places in `blob`."""
    return {
        name: np.frombuffer(blob, dtype, math.prod(shape), start).reshape(shape).tolist()
        for name, (_, dtype, shape, start) in packed.items()
    }


def _named(names: str, values: list[Any]) -> Record:
    return dict(zip(names.split(), values, strict=False))


def _examples(rows: list[Any]) -> list[Record]:
    """Their ids and times were not stored, so any `prune` erases them."""
    return [_named(EXAMPLE, row) | {"id": ""} for row in rows]


def _model(learned: Record) -> Record:
    return {key: learned[key] for key in ("first", "maps", "widths", "policy")} | {
        "actions": learned.get("actions"),
        "appended_at": learned.get("appended_at"),
        "memory": _examples(learned["memory"]),
        "unreviewed": _examples(learned.get("unreviewed", [])),
        "sample": learned.get("sample", []),
        "settled": learned.get("settled", True),
    }


def _pending(record: Record, learned: Record) -> Record:
    """Nothing is known of the rewards' delays."""
    pending, rewards = record["pending"], record["rewards"]
    ids, waiting = pending.get("ids", {}), pending["tickets"]
    issued = sum(stop - start for runs in ids.values() for start, stop in runs)
    decisions = max(issued, rewards + len(waiting))
    serials = enumerate(waiting, decisions - len(waiting))
    hits = sum(row[2] != 0 for row in learned.get("memory", ()))
    return {
        "offers": pending["offers"],
        "tickets": [_named(TICKET, row) | {"serial": serial} for serial, row in serials],
        "serials": {},  # an old snapshot holds its tickets
        "kept": learned.get("recent", []),
        "pending": {
            "ids": ids,
            "counts": {
                "decisions": decisions,
                "rewards": rewards,
                "expired": decisions - rewards - len(waiting),
            },
            "timing": {
                "ages": [{}, {}],
                "uploads": {},
                "known": [len(learned.get("memory", ())) - hits, hits],
            },
            "inference": {},
            "held": [],
            "reported": None,
        },
    }


def _spending(spending: list[Any], codec: ContextCodec) -> Record:
    record = _named("are_stated stated reported pacer", spending)
    return record | {"pacer": plain_numbers(record["pacer"], bytes(codec.blob))}


def _catalogue(record: Record, codec: ContextCodec) -> Record:
    tables, encoders = dict(record["items"]["tables"]), {}
    for side, fields in zip(("context", "item"), record["sides"], strict=True):
        encoder = encoders[side] = fields and _named("form shape rows text embedding", fields)
        if encoder and encoder["rows"]:
            encoder["rows"] = _named("centres ignored slots", encoder["rows"])
    records = _named("visitor_names visitors losses count", record["records"])
    return {
        "records": records | {"items": tables.pop("records")},
        "items": record["items"] | {"tables": tables},
        "encoders": encoders,
        "is_settled": record["settled"],
        "retriever": record["retriever"] and _retriever(record["retriever"], codec),
    }


def _retriever(fields: list[Any], codec: ContextCodec) -> Record:
    """Its covariance was FᵀF times the prior variance of 0.5."""
    record = _named("count centre reach recent map ridge", fields)
    ridge = record.pop("ridge")
    theta, factor = (codec.unpack(ridge[name]) for name in ("coefficients", "factor"))
    recent = [[pair, "", reward, slot] for pair, slot, reward in record["recent"]]
    return record | {
        "theta": codec.pack(theta.reshape(-1)),
        "factor": codec.pack(factor.reshape(theta.size, -1) * factor.dtype.type(0.5**0.5)),
        "recent": _examples(recent),
        "map": {name.replace(".", "/"): packed for name, packed in record["map"].items()},
    }
