import pytest

from tests.store import postgres
from tests.store.workers import ARMS, maps
from torchbandits import Bandit


@pytest.fixture(scope="session")
def server():
    with postgres.running() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def address(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("server").new_database()


@pytest.fixture
def worker(address):
    """Each call opens the test's store, as another process would."""
    opened = []

    def open_store(arms=ARMS, **arguments):
        usual = {"features": maps(), "policy": "evidence", "store": address}
        opened.append(Bandit(arms, **usual | arguments))
        return opened[-1]

    yield open_store
    for bandit in opened:
        bandit.close()
