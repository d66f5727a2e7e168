import json
import tarfile
from pathlib import Path

import pytest

from tests.harness.conftest import kept_jobs, quicker_hydra, shell, without_pictures  # noqa: F401
from tests.release.cases import FIXTURES


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Put a fixture's files in the working folder, and return what its release showed of them."""
    monkeypatch.chdir(tmp_path)

    def unpack(name):
        with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
            archive.extractall(filter="data")
        return json.loads(Path("expected.json").read_text(encoding="utf-8"))

    return unpack
