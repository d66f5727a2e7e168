"""Writing files so that a crash or a full disk leaves the old one whole."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

OWNER_WRITES = 0o600


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path, and move it into the place of `path` if the block succeeds.

    A link stays, and its target is replaced. The file keeps its mode, or gets the umask's.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is a folder or a device, and not a file")
    scratch = target.with_name(f".{uuid.uuid4().hex}.part{Path(path).suffix}")
    try:
        mode = _create_like(scratch, target)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.chmod(mode)  # a writer may have put a file of its own there
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _create_like(scratch: Path, target: Path) -> int:
    """Returns the mode for `target`. Nobody may read `scratch` who may not read that."""
    if not target.exists():
        scratch.touch()
        return stat.S_IMODE(scratch.stat().st_mode)
    mode = stat.S_IMODE(target.stat().st_mode)
    scratch.touch(mode | OWNER_WRITES)
    return mode
