"""Vowpal Wabbit's logs as tables: dsjson, and the text format of `--cb` and `--cb_adf`.

They are read as its parser reads them. An action with features is the item that they describe,
whatever its place among the actions. A feature that a row lacks is 0, and an event with no label
is passed over. The columns have dsjson's names, whichever format the file is in.
"""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import pandas as pd

from torchbandits.data.files import TextFile, frame_of_records, json_object

ROLES = {"arm": "_label_Action", "reward": "_label_cost", "propensity": "_label_probability"}
OFFER, TIME, DROPPED, CONTEXT = "a", "Timestamp", "pdrop", "c."
ITEMS = "_multi"  # the (name, features) of each action that no earlier row has had

Features = dict[str, Any]
Event = tuple[int, dict[str, Any]]  # a line's number, and its row

_JSON_LABEL = re.compile(r'\s*\{.*"(_label_cost|_label_ca|_outcomes)"\s*:')
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# Labels and a weight, then a tag, which either begins with an apostrophe or touches the bar.
_TEXT_LINE = re.compile(
    rf"\s*((?:(?:shared|{_NUMBER}(?::{_NUMBER}){{0,2}})\s+)*)(?:'(\S*)\s*|([^\s|]*))\|"
)


def is_log(head: list[str]) -> bool:
    """By a file's first lines. A table between bars has no label, or no line without one."""
    if any(map(_JSON_LABEL.match, head)):
        return True
    starts = [_TEXT_LINE.match(line) for line in head if line.strip()]
    return all(starts) and any(start and start[1] for start in starts)


def read_events(file: TextFile) -> pd.DataFrame:
    is_json = any(map(_JSON_LABEL.match, file.head))
    frame = frame_of_records(_json_events(file) if is_json else _text_events(file), file.name)
    if frame.empty:
        raise ValueError(
            f"{file.name} is in Vowpal Wabbit's format, but has no event to learn from with an "
            "action, a cost and a probability, as those for `--cb` and `--cb_adf` have"
        )
    for name in frame.columns[frame.columns.str.startswith(CONTEXT) | (frame.columns == DROPPED)]:
        if all(isinstance(cell, int | float) for cell in frame[name].dropna()):
            frame[name] = frame[name].astype("float64").fillna(0)
    return frame


def _json_events(file: TextFile) -> Iterator[Event]:
    seen: set[str] = set()
    for number, line in file.lines():
        where = f"line {number} of {file.name}"
        event = json_object(line, where) if line.lstrip().startswith("{") else {}
        if "_outcomes" in event or "_label_ca" in event:
            raise ValueError(f"{where} has slots or a continuous action, which cannot be read")
        event = {_LABELS.get(key.lower(), key): value for key, value in event.items()}
        if "_label_cost" not in event or event.get("_skipLearn") or event.get(DROPPED) == 1:
            continue
        if event.get(OFFER) == []:
            continue
        try:
            yield number, _json_row(event, seen)
        except (AttributeError, LookupError, TypeError, RecursionError):
            raise ValueError(f"{where} is no dsjson event with one of its actions chosen") from None


_LABELS = {name.lower(): name for name in (*ROLES.values(), "_labelIndex")}  # in any letter case


def _json_row(event: dict[str, Any], seen: set[str]) -> dict[str, Any]:
    shared = event.get("c") or {}
    row = {key: value for key, value in event.items() if not isinstance(value, dict | list)}
    row["c"] = _json_features(shared)
    if not (actions := shared.get("_multi")):
        return row | {OFFER: event.get(OFFER)}
    items = [_json_features(action) for action in actions]
    tags = [each.get("_tag") or _item_id(item) for each, item in zip(actions, items, strict=True)]
    place = event["_labelIndex"] if "_labelIndex" in event else event[ROLES["arm"]] - 1
    row |= _choice(tags, items, place, seen)
    # An item that is on offer twice has the chances of both its places.
    places = [at for at, name in enumerate(row[OFFER], 1) if name == row[ROLES["arm"]]]
    if len(places) > 1 and "p" in event:
        chances = dict(zip(event[OFFER], event["p"], strict=False))
        row[ROLES["propensity"]] = min(sum(chances.get(at, 0) for at in places), 1)
    return row


def _item_id(item: Features) -> Any:
    return item["i"].get("id") if isinstance(item.get("i"), dict) else None


def _json_features(record: dict[str, Any]) -> Features:
    """A key that begins with _ is no feature, but for `_text`. A list of objects is one object."""
    features = {}
    for key, value in record.items():
        if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
            value = {name: cell for each in value for name, cell in each.items()}
        if value is not None and (key == "_text" or not key.startswith("_")):
            features[key] = _json_features(value) if isinstance(value, dict) else value
    return features


def _choice(tags: list[Any], items: list[Features], place: int, seen: set[str]) -> dict[str, Any]:
    """An action is named by its tag, or else by its features, or else by its place from 1."""
    if not 0 <= place < len(items):
        raise IndexError(place)
    names = [
        str(tag or (_described(item) if item else at)).strip()
        for at, (tag, item) in enumerate(zip(tags, items, strict=True), 1)
    ]
    new = [pair for pair in zip(names, items, strict=True) if pair[0] not in seen]
    seen.update(names)
    return {ROLES["arm"]: names[place], OFFER: names, ITEMS: new}


def _described(item: Features) -> str:
    """The value of its only feature, as `sports` for `|Action article=sports`, or all of them."""
    value: Any = item
    while isinstance(value, dict | list) and len(value) == 1:
        (value,) = value.values() if isinstance(value, dict) else value
    return value if isinstance(value, str) else json.dumps(item, sort_keys=True, ensure_ascii=False)


def _text_events(file: TextFile) -> Iterator[Event]:
    """For `--cb` an event is a line. For `--cb_adf` it is a block, with a line for each action."""
    starts = [start[1].split() for line in file.head if (start := _TEXT_LINE.match(line))]
    has_blocks = "\n\n" in "".join(line.lstrip(" ") for line in file.head).strip() and [] in starts
    is_adf = has_blocks or any(w == "shared" or w[:2] == "0:" for words in starts for w in words)
    seen: set[str] = set()
    for is_filled, block in groupby(file.lines(), lambda line: bool(line[1].strip())):
        lines = (_text_line(number, line, file.name) for number, line in block if is_filled)
        if is_adf:
            yield from _block_events(list(lines), seen, file.name)
            continue
        for number, labels, _, features in lines:
            if paid := next((label for label in labels if len(label) == 3), None):
                offer = [label[0] for label in labels] if len(labels) > 1 else None
                yield number, _label(paid) | {OFFER: offer, "c": features}


def _block_events(lines: list[Any], seen: set[str], name: str) -> Iterator[Event]:
    shared = lines.pop(0)[3] if lines and lines[0][1] == [["shared"]] else {}
    paid = [(at, each) for at, line in enumerate(lines) for each in line[1] if len(each) == 3]
    if len(paid) > 1:
        raise ValueError(
            f"line {lines[paid[1][0]][0]} of {name} is the second action of its event with a "
            "cost: put an empty line between events"
        )
    for place, label in paid:
        numbers, _, tags, items = map(list, zip(*lines, strict=True))
        yield numbers[place], _label(label) | _choice(tags, items, place, seen) | {"c": shared}


def _label(parts: list[str]) -> dict[str, Any]:
    return dict(zip(ROLES.values(), (parts[0], float(parts[1]), float(parts[2])), strict=True))


def _text_line(number: int, line: str, name: str) -> tuple[int, list[list[str]], str, Features]:
    """Its number, labels, tag and features. `a:2` is a number, `a=b` a category, and `a` a tag."""
    if not (start := _TEXT_LINE.match(line)):
        raise ValueError(f"line {number} of {name} is not `action:cost:probability | features`")
    features: Features = {}
    for part in line[start.end() :].split("|"):
        words = part.split()
        space, _, scale = (words.pop(0) if part[:1].strip() else "").partition(":")
        cells = features.setdefault(space, {}) if space else features
        for word in words:
            key, mark, value = word.partition(":" if ":" in word else "=")
            if mark == ":" and re.fullmatch(_NUMBER, value):
                factor = float(scale) if re.fullmatch(_NUMBER, scale) else 1.0
                so_far = cells[key] if isinstance(cells.get(key), float) else 0.0
                cells[key] = so_far + factor * float(value)
            elif mark and key not in cells:
                cells[key] = value
            else:
                cells.setdefault("_tags", []).append(word)
    return number, [word.split(":") for word in start[1].split()], start[2] or start[3], features
