import os

import pytest
import torch
from hypothesis import settings

# Tests run in parallel processes, on tensors too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_embedding_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHBANDITS_CACHE", str(tmp_path_factory.mktemp("cache")))
