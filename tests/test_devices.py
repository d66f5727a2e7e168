"""These need no GPU: what torch says of one is replaced."""

import numpy as np
import pytest
import torch
from torch import nn

from experiments.launches import count
from tests.policies.catalogue import simulation
from torchbandits import Bandit, devices
from torchbandits.checks import DeferredChecks
from torchbandits.devices import pick_device
from torchbandits.environments import Legendre, Logistic
from torchbandits.evaluation import Simulation
from torchbandits.policies.base import draw
from torchbandits.policies.logistic import ofu_ecolog
from torchbandits.policies.selection import ALEXP, Evidence
from torchbandits.randomness import Randomness


def pretend(monkeypatch, gpus, available):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


def test_auto_takes_a_gpu_that_works_where_a_round_outweighs_its_launches(monkeypatch):
    small, large = Legendre(runs=20).problem, Legendre(runs=500).problem
    policies = Evidence(small), Evidence(large), ALEXP(large)
    pretend(monkeypatch, 1, available=True)
    assert [pick_device("auto", policy).type for policy in policies] == ["cpu", "cuda", "cpu"]
    pretend(monkeypatch, 1, available=False)
    assert pick_device("auto", Evidence(large)).type == "cpu"


@pytest.mark.parametrize(
    ("make", "environment", "operators", "waits"),
    [(Evidence, Legendre, 69, 0), (ofu_ecolog, Logistic, 140, 0), (ALEXP, Legendre, 520, 1.2)],
)
def test_a_round_asks_little_of_a_gpu(make, environment, operators, waits):
    small = environment(runs=2) if environment is Logistic else environment(4, grid=30, runs=2)
    policy = make(small.problem)
    found = count(Simulation(policy, small), rounds=32 if make is ofu_ecolog else 4)
    assert found.operators <= operators
    assert (waits > 0) == (found.waits > 0)
    assert found.waits <= waits
    assert devices.launches(policy) == pytest.approx(found.operators, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "name"), [("legendre", "ucb"), ("logistic", "ts_ecolog"), ("table", "ofu_ecolog")]
)
def test_a_policy_knows_about_how_many_operators_it_launches(kind, name):
    game = simulation(kind, name)
    assert devices.launches(game.policy) == pytest.approx(count(game, 1, 2).operators, rel=0.2)


@pytest.mark.parametrize("device", ["mps", "cuda", torch.device("cuda", 1), "meta"])
def test_a_bandit_refuses_a_device_that_it_cannot_use(monkeypatch, tmp_path, device):
    pretend(monkeypatch, 0, available=False)
    with pytest.raises(ValueError, match="device"):
        Bandit([0, 1], device=device)
    Bandit([0, 1]).save(tmp_path / "bandit")
    with pytest.raises(ValueError, match="device"):
        Bandit.load(tmp_path / "bandit", device=device)


def test_state_that_the_gpu_has_no_room_for_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**7, 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    policy = Evidence(Legendre(degree=20, terms=3, grid=2, runs=300).problem)
    with pytest.raises(ValueError, match=r"need 0\.1 GB, and 0\.0 GB is free on cuda:0"):
        devices.moved(policy, torch.device("cuda", 0))


@pytest.mark.parametrize("level", ["", "slurm/job_7", "slurm/job_7/step_0"])
@pytest.mark.parametrize(("controller", "limit", "used", "cached"), devices.CGROUP_VERSIONS)
def test_the_limit_of_a_container_or_of_any_group_above_the_process_counts(
    monkeypatch, tmp_path, level, controller, limit, used, cached
):
    monkeypatch.setattr(devices, "CGROUP", tmp_path)
    monkeypatch.setattr(devices, "OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(f"4:{controller}:/slurm/job_7/step_0\n2:cpu,cpuacct:/other\n")
    (folder := tmp_path / controller / level).mkdir(parents=True, exist_ok=True)
    files = {limit: "300000000\n", used: "250000000\n", "memory.stat": f"a 1\n{cached} 50000000\n"}
    for name, text in files.items():
        (folder / name).write_text(text)
    devices.require_memory("this", 0.9e8)
    with pytest.raises(ValueError, match=r"0\.1 GB is free"):
        devices.require_memory("this", 1.1e8)
    (folder / limit).write_text("max\n")
    devices.require_memory("this", 1.1e8)


class Elsewhere(torch.Tensor):
    """It says that it is not on the CPU."""

    is_cpu = False


def test_off_the_cpu_a_round_keeps_its_arms_in_range_and_is_refused_at_the_end_of_the_step():
    environment, checks = Legendre(grid=5, runs=2), DeferredChecks()
    policy, offer = Evidence(environment.problem), environment.offer()
    wrong = torch.tensor([0, 9]).as_subclass(Elsewhere)
    with pytest.raises(ValueError, match="out of range"):
        policy.update(offer, wrong, torch.ones(2))
    with checks:
        policy.update(offer, wrong, torch.ones(2))
    with pytest.raises(ValueError, match="out of range"):
        checks.finish()
    with checks:
        chances = torch.full((2, 5), torch.nan).as_subclass(Elsewhere)
        assert (draw(chances, Randomness(0, "arms")) < 5).all()
    with pytest.raises(ValueError, match="a score is NaN"):
        checks.finish()


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("matrix", torch.eye(3))

    def forward(self, x):
        return x @ self.matrix


def test_a_map_with_buffers_alone_is_given_inputs_like_them():
    bandit = Bandit([0, 1], {"mine": Projection()})
    assert [bandit.choose(np.ones(3)).arm in (0, 1) for _ in range(2)] == [True, True]
