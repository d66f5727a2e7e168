"""A store of format 1, as format 2: snapshots in parts, arrivals, and budgets as plain numbers."""

import json
from collections.abc import Callable

from torchbandits.data.journal import ABOUT, BUDGET, JOURNAL, PART, SNAPSHOTS, Journal
from torchbandits.migrate.bandit import plain_numbers


def upgrade(journal: Journal, check: Callable[[], object]) -> None:
    """The snapshot is a saved bandit, which is converted when it is opened.

    If `check` raises, as for a worker that does not match, the store stays as it was.
    """
    run = journal.run
    with journal.transaction(seconds=3_600):
        if not run(f"UPDATE {ABOUT} SET format = 2 WHERE format = 1 RETURNING format"):
            return  # another worker was quicker
        ((position, size),) = run(f"SELECT position, length(state) FROM {SNAPSHOTS}")
        part = f"SELECT substr(state, ?, ?) FROM {SNAPSHOTS}"
        snapshot = b"".join(run(part, start + 1, PART)[0][0] for start in range(0, size, PART))
        run(f"DROP TABLE {SNAPSHOTS}")
        journal.create_tables()
        journal.put_snapshot(position, snapshot)
        unread = f"SELECT position, record, arrays FROM {JOURNAL} WHERE kind = ? AND position > ?"
        for at, packed, arrays in run(unread, BUDGET, position):
            record = json.dumps(plain_numbers(json.loads(packed), arrays))
            run(f"UPDATE {JOURNAL} SET record = ?, arrays = NULL WHERE position = ?", record, at)
        check()
