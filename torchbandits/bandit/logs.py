"""A bandit and logs: learning from any policy's, and writing its own."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.catalogue.items import Items
from torchbandits.bandit.decisions import Request
from torchbandits.bandit.inputs import Names, as_cost, as_name, as_number, snapshot, unknown
from torchbandits.bandit.learner import Event, Learner, Rebuilt, Resumed
from torchbandits.bandit.model import Example, Logged
from torchbandits.bandit.pending import MOST_LISTED, Outcome, Pending, Ticket
from torchbandits.bandit.settings import Settings
from torchbandits.data.csv_log import LogRow, LogWriter
from torchbandits.data.database import is_store
from torchbandits.data.journal import REWARD, StoreLog, read_store
from torchbandits.data.logs import IfThere, Log, by_name, read_log


class DecisionLog:
    """A row for each reward, and one with no reward for each miss that was only inferred."""

    def __init__(self, path: str | Path, learner: Learner) -> None:
        self.writer, self.unwritten = LogWriter(path), list[LogRow]()
        # Those that were rewarded after the last save must not be logged twice.
        learner.logged = self.writer.rewards_of(learner.pending.waiting)

    def write(self, events: Sequence[Event], learner: Learner) -> None:
        """Before the events are applied: all of their rewards, or none if it raises."""
        waiting = learner.pending.waiting
        rows = [
            _log_row(waiting[each.id], each.reward, each.time, each.cost)
            for each in events
            if isinstance(each, Outcome)
            and each.reward is not None
            and each.id in waiting
            and each.id not in learner.logged
        ]
        self.writer.write(self.unwritten + rows)
        self.unwritten = []

    def write_inferred(self, tickets: Sequence[Ticket], learner: Learner, now: float) -> None:
        """The call has been applied, so rows that cannot be written now go with the next."""
        silent = (
            t for t in tickets if t.id in learner.pending.waiting and t.id not in learner.logged
        )
        self.unwritten += [_log_row(ticket, None, now, None) for ticket in silent]
        with suppress(OSError):
            self.write([], learner)


def _log_row(ticket: Ticket, reward: float | None, time: float, cost: float | None) -> LogRow:
    offered = ticket.offer_size or ticket.offered
    if not isinstance(offered, int) and len(offered) > MOST_LISTED:
        offered = len(offered)
    return LogRow(
        id=ticket.id,
        arm=ticket.arm,
        propensity=ticket.propensity,
        reward=reward,
        context=ticket.context,
        available=offered,
        decided=ticket.time,
        rewarded=time,
        slate=ticket.slate,
        slot=ticket.slot,
        cost=ticket.cost if cost is None else cost,
        arm_features=None if hasattr(ticket.features, "getbands") else ticket.features,
    )


def warm_start(log: Any, columns: dict[str, Any], learner: Learner, now: float) -> list[Event]:
    """Learn a log's rows, and take over the decisions that still wait in a store.

    A warning counts the rows that are skipped: those whose id the bandit is done with, and those
    for which it has neither the arm nor a use for the features that were shown.
    """
    settings, source, store = learner.settings, learner.source, StoreLog([], set())
    if is_store(log):
        log = store = read_store(log)
    if store.waiting and all(row.reward is None for row in store.rows):
        log = []  # `read_log` would refuse it
    elif log is store or _is_readable(log):
        text = settings.text
        if text is not None and source.model.features.arms.features is not None:
            text = IfThere(text)  # it may be a column of the items alone
        columns = {"propensity": None, "text": text} | columns
        log = read_log(log, **columns)
    elif columns:
        raise ValueError(f"{min(columns)}=… names a column, so it needs a file or a DataFrame")
    if isinstance(log, Log):
        rows = _of_known_arms(_logged(log, learner, now), source.arms, log.arms)
    elif isinstance(log, Iterable):
        rows = [Logged(_example(n, row, settings, now)) for n, row in enumerate(log)]
        rows = _of_known_arms(_in_fair_order(rows, None, settings.seed), source.arms, ())
    else:
        raise ValueError(f"a log must be a file, a DataFrame or a list of rows, not {log!r:.60}")
    events: list[Event] = [Rebuilt(source.warmed(rows), rows)] if rows else []
    # A reward that the log holds back is sent like any other, so it waits here for its turn.
    late = {row.id: row.reward for row in getattr(log, "held_back", ())}
    resumed = _resumed(store, getattr(log, "rows", None) or (), late, learner)
    if resumed.tickets and not (rows or source.model.policy):
        events.append(Rebuilt(source.started(Request(resumed.tickets[0].context))))
    events += [resumed] if resumed.tickets else []
    known = learner.pending.waiting.keys() | {ticket.id for ticket in resumed.tickets}
    paid = ((id, settings.checked_reward(reward)) for id, reward in late.items() if id in known)
    return [*events, *(Outcome(REWARD, id, now, reward) for id, reward in paid)]


def _resumed(
    store: StoreLog, learned: Sequence[LogRow], late: Iterable[str], learner: Learner
) -> Resumed:
    """The decisions that wait or are `late`. Those that were `learned` as misses come first."""
    wanted, names = store.waiting.union(late), learner.source.model.features.arms.names
    rows = [row for row in store.rows if row.id in wanted and row.id not in learner.pending.ids]
    misses = {row.id for row in learned if row.reward is None}
    rows.sort(key=lambda row: (row.id not in misses, row.decided))
    return Resumed([_ticket(row, names) for row in rows], sum(row.id in misses for row in rows))


def _ticket(row: Any, names: Names) -> Ticket:
    offered = names if row.available == names else row.available  # most tickets share one
    rest = {"slate": row.slate, "slot": row.slot, "features": row.arm_features, "cost": row.cost}
    return Ticket(row.id, row.decided, row.arm, row.propensity, offered, row.context, **rest)


def _in_fair_order(rows: list[Logged], times: Any, seed: int) -> list[Logged]:
    """By time where it is known, and else at random: a log may be sorted by its rewards."""
    order = np.random.default_rng(seed % 2**64).permutation(len(rows))
    if times is not None:
        order = order[np.argsort(np.asarray(times)[order], kind="stable")]
    return [rows[at] for at in order.tolist()]


def _describes_alike(log: Log, items: Items) -> bool:
    """Not if all the items that both have differ: they have then been described anew."""
    shown = [(row.arm, row.arm_features) for row in log.rows or () if row.arm in items.positions]
    return not shown or any(items.has(*each) for each in reversed(shown))


def _are_new(rows: Sequence[LogRow], pending: Pending) -> torch.Tensor:
    """Silence in the log says nothing new of a decision that waits here."""
    new = [
        not pending.is_done(row.id) and (row.reward is not None or row.id not in pending.waiting)
        for row in rows
    ]
    if skipped := new.count(False):
        warnings.warn(
            f"skipped {skipped:,} of the log's {len(rows):,} rows, which were learned already",
            stacklevel=2,
        )
    return torch.tensor(new, device="cpu")


def _is_readable(log: Any) -> bool:
    first = log[0] if isinstance(log, list | tuple) and log else log
    return isinstance(first, str | PathLike | LogRow) or hasattr(log, "columns")


def _example(number: int, row: Any, settings: Settings, now: float) -> Example:
    if not (isinstance(row, tuple | list) and len(row) in (3, 4)):
        raise ValueError(
            f"row {number} must be (context, arm, reward), with or without a propensity"
        )
    if len(row) == 4 and not 0 < (as_number(row[3]) or 0) <= 1:
        raise ValueError(f"the propensity of row {number} must lie in (0, 1], not {row[3]!r:.60}")
    arm, reward = row[1], settings.checked_reward(row[2], f"the reward of row {number}")
    if type(arm) not in (str, int):  # pandas may have made it a float
        value = as_number(arm)
        arm = as_name(int(value) if isinstance(value, float) and value.is_integer() else arm)
    return Example(snapshot(row[0]), arm, reward, time=now)


def _of_known_arms(rows: list[Logged], arms: Arms | Items, logged: Sequence[str]) -> list[Logged]:
    """If no arm of the log is known, the cause is a wrong column, and not a retired arm."""
    known = [row.example.arm in arms.positions or row.shown is not None for row in rows]
    unknown_rows = (row for row, is_known in zip(rows, known, strict=True) if not is_known)
    if strangers := list(dict.fromkeys(row.example.arm for row in unknown_rows)):
        if not any(known) and by_name(arms.names).keys().isdisjoint(logged):
            raise unknown("arm", strangers[0], arms.names)
        names = ", ".join(f"{name!r:.40}" for name in strangers[:5])
        warnings.warn(
            f"skipped {known.count(False):,} of the log's {len(rows):,} rows, whose "
            f"arms the bandit does not have: {names}{', …' if len(strangers) > 5 else ''}",
            stacklevel=2,
        )
    return list(compress(rows, known))


def _logged(log: Log, learner: Learner, now: float) -> list[Logged]:
    """The rows that are new to the bandit, with contexts as `choose` would have been given them."""
    settings, arms = learner.settings, learner.source.arms
    if log.text is not None and settings.text is None and len(log.context_names) > 1:
        raise ValueError(
            f"the log has more columns than the text {log.text!r}: make the bandit with "
            f"text={log.text!r}, or leave the others out with context=[]"
        )
    with_shown, log = isinstance(arms, Items) and _describes_alike(log, arms), log.unweighted()
    log = log if log.rows is None else log.where(_are_new(log.rows, learner.pending))
    names = {text: arms.names[at] for text, at in by_name(arms.names).items()}
    slots = [0] * len(log) if log.slot is None else log.slot.tolist()
    columns = log.given_contexts(settings.text), log.arm.tolist(), log.reward.tolist(), slots
    found = []
    for n, (context, at, reward, slot) in enumerate(zip(*columns, strict=True)):
        own, name = log.rows[n] if log.rows else None, log.arms[at]
        row = context, names.get(name, name if own is None else own.arm), reward
        example = _example(n, row, settings, now)
        example.slot = slot
        if own is None:
            found.append(Logged(example))
        else:
            example.id, example.time = own.id, own.rewarded or own.decided or now
            cost = None if own.cost is None else as_cost(own.cost, f"the cost of row {n}")
            found.append(Logged(example, snapshot(own.arm_features) if with_shown else None, cost))
    # A bandit's own log is in the order of its decisions, also within one instant.
    return found if log.rows else _in_fair_order(found, log.time, settings.seed)
