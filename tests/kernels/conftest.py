import pytest
import torch

from torchbandits import kernels


@pytest.fixture(params=["kernels", "torch"])
def path(request):
    with kernels.use_kernels(request.param == "kernels"):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def threads(monkeypatch):
    """Sets the number of threads of the kernels alone, however small their work is."""
    monkeypatch.setattr(kernels, "LEAST_WORK", 1)
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)
