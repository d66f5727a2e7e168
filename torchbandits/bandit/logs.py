"""A bandit and logs: learning from any policy's, and writing its own."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchbandits.bandit.arms import Arms
from torchbandits.bandit.catalogue.items import Items
from torchbandits.bandit.decisions import Request
from torchbandits.bandit.inputs import as_cost, as_number, snapshot, unknown
from torchbandits.bandit.learner import Event, Learner, Rebuilt, Resumed
from torchbandits.bandit.model import Example, Logged
from torchbandits.bandit.pending import MOST_LISTED, Outcome, Pending, Ticket
from torchbandits.bandit.settings import Settings
from torchbandits.data.codec import Context
from torchbandits.data.csv_log import LogRow, LogWriter
from torchbandits.data.journal.entries import REWARD, is_store
from torchbandits.data.logs import Log, by_name, read_log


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
    return LogRow(
        id=ticket.id,
        arm=ticket.arm,
        propensity=ticket.propensity,
        reward=reward,
        context=ticket.context,
        available=offered
        if isinstance(offered, int) or len(offered) <= MOST_LISTED
        else len(offered),
        decided=ticket.time,
        rewarded=time,
        slate=ticket.slate,
        slot=ticket.slot,
        cost=ticket.cost if cost is None else cost,
        arm_features=None if hasattr(ticket.features, "getbands") else ticket.features,
    )


def warm_start(log: Any, columns: dict[str, Any], learner: Learner, now: float) -> list[Event]:
    """Learn a log's rows, and take over the decisions that still wait in it.

    A warning counts the rows that are skipped: those whose id the bandit is done with, and those
    for which it has neither the arm nor a use for the features that were shown.
    """
    settings, arms, pending = learner.settings, learner.source.arms, learner.pending
    waiting, ends, has_rewards = _open_in(log, learner) if is_store(log) else ({}, {}, True)
    if _is_readable(log):
        columns = {"propensity": None, "text": settings.text} | columns
        # A store whose decisions all still wait has nothing to learn, and read_log refuses it.
        log = [] if waiting and not has_rewards else read_log(log, **columns)
    elif columns:
        raise ValueError(f"{min(columns)}=… names a column, so it needs a file or a DataFrame")
    times, inferred, late = None, [], []
    if isinstance(log, Log):
        shows_alike, recent = (
            isinstance(arms, Items) and _describes_alike(log, arms),
            log.held_back,
        )
        log = log.unweighted()
        log = log if log.rows is None else log.where(_are_new(log.rows, pending))
        rows = _logged(log, arms, settings, shows_alike, now)
        # A bandit's own log is in the order of its decisions, also within one instant.
        times = log.time if log.rows is None else range(len(log))
        inferred = [row.id for row in log.rows or () if row.reward is None]
        late = [row for row in recent if row.reward is not None]
    elif isinstance(log, Iterable):
        rows = [Logged(_example(n, row, settings)._replace(time=now)) for n, row in enumerate(log)]
    else:
        raise ValueError(f"a log must be a file, a DataFrame or a list of rows, not {log!r:.60}")
    rows = [rows[at] for at in _fair_order(len(rows), times, settings.seed)]
    rows = _of_known_arms(rows, arms, log.arms if isinstance(log, Log) else ())
    events: list[Event] = [Rebuilt(learner.source.warmed(rows), rows)] if rows else []
    # Those that the log counts as misses come first, and those that it holds back have ended.
    taken = [waiting.pop(id) for id in inferred if id in waiting]
    others = [*waiting.values(), *(ends[row.id] for row in late if row.id in ends)]
    tickets = [*taken, *sorted(others, key=lambda ticket: ticket.time)]
    if tickets:
        if not (rows or learner.source.model.policy):
            first = Request(tickets[0].context)
            events.append(Rebuilt(learner.source.started(first)))
        events.append(Resumed(tickets, len(taken)))
    known = pending.waiting.keys() | {ticket.id for ticket in tickets}
    paid = ((row.id, settings.checked_reward(row.reward)) for row in late if row.id in known)
    return [*events, *(Outcome(REWARD, id, now, reward) for id, reward in paid)]


def _fair_order(count: int, times: Any, seed: int) -> list[int]:
    """By time where it is known, and else at random: a log may be sorted by its rewards."""
    order = np.random.default_rng(seed % 2**64).permutation(count)
    if times is not None:
        order = order[np.argsort(np.asarray(times)[order], kind="stable")]
    return order.tolist()


def _open_in(address: Any, learner: Learner) -> tuple[dict[str, Ticket], dict[str, Ticket], bool]:
    """A store's waiting decisions, the later ones that have ended, and whether any has paid."""
    from torchbandits.data.journal.journal import Journal

    waiting, ended = dict[str, Ticket](), dict[str, Ticket]()
    names = learner.source.model.features.arms.names
    with closing(Journal(address, create=False)) as journal:
        for entry, end in (history := journal.history(None)):
            if (id := str(entry.id)) not in learner.pending.ids and (end is None or waiting):
                record, codec = entry.contents()
                ticket = Ticket.of(record | {"id": id, "time": entry.time}, codec, names)
                if end is None:
                    waiting[id] = ticket
                elif waiting:  # a reward is held back only behind a decision that waits
                    ended[id] = ticket
    return waiting, ended, any(end and end.reward is not None for _, end in history)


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


def _example(number: int, row: Any, settings: Settings) -> Example:
    if not (isinstance(row, tuple | list) and len(row) in (3, 4)):
        raise ValueError(
            f"row {number} must be (context, arm, reward), with or without a propensity"
        )
    if len(row) == 4 and not 0 < (as_number(row[3]) or 0) <= 1:
        raise ValueError(f"the propensity of row {number} must lie in (0, 1], not {row[3]!r:.60}")
    reward = settings.checked_reward(row[2], f"the reward of row {number}")
    arm = row[1].item() if getattr(row[1], "ndim", None) == 0 else row[1]
    arm = int(arm) if isinstance(arm, float) and arm.is_integer() else arm
    if isinstance(arm, bool) or not isinstance(arm, str | int):
        raise ValueError(f"an arm is named by a string or a whole number, not {arm!r:.60}")
    return Example(snapshot(row[0]), arm, reward)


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


def _logged(
    log: Log, arms: Arms | Items, settings: Settings, with_shown: bool, now: float
) -> list[Logged]:
    position = by_name(arms.names)
    names = [arms.names[position[name]] if name in position else None for name in log.arms]
    slots = [0] * len(log) if log.slot is None else log.slot.tolist()
    columns = _contexts_of(log, settings), log.arm.tolist(), log.reward.tolist(), slots
    found = []
    for number, (context, at, reward, slot) in enumerate(zip(*columns, strict=True)):
        own = None if log.rows is None else log.rows[number]
        arm = names[at] if names[at] is not None else log.arms[at] if own is None else own.arm
        example = _example(number, (context, arm, reward), settings)
        if own is None:
            found.append(Logged(example._replace(slot=slot, time=now)))
        else:
            cost = None if own.cost is None else as_cost(own.cost, f"the cost of row {number}")
            shown = snapshot(own.arm_features) if with_shown else None
            example = example._replace(
                slot=slot, id=own.id, time=own.rewarded or own.decided or now
            )
            found.append(Logged(example, shown, cost))
    return found


def _contexts_of(log: Log, settings: Settings) -> Sequence[Context]:
    """In the form that `choose` would have been given."""
    if log.text is not None and settings.text is None and len(log.context_names) > 1:
        raise ValueError(
            f"the log has more columns than the text {log.text!r}: make the bandit with "
            f"text={log.text!r}, or leave the others out with context=[]"
        )
    return log.given_contexts(settings.text)
