import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.bandit.routing import CONTEXTS, accuracy, every_policy, maps, router, serve
from torchbandits import Bandit
from torchbandits.features import RandomReLU

FORMAT_1 = Path(__file__).with_name("format_1.safetensors")
KILLED_WHILE_SAVING = """
import os, signal, sys
from torchbandits import Bandit
from pathlib import Path

def write_half(path, data):
    path.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)

Path.write_bytes = write_half
Bandit(["x"]).save(sys.argv[1])
"""


@pytest.fixture
def saved(tmp_path):
    bandit = router()
    serve(bandit, CONTEXTS[:10])
    bandit.save(tmp_path / "bandit.safetensors")
    return tmp_path / "bandit.safetensors"


@every_policy
@pytest.mark.parametrize("stop", [0, pytest.param(20, marks=pytest.mark.slow), 45])
def test_decisions_go_on_bit_for_bit(tmp_path, policy, stop):
    first = router(policy)
    serve(first, CONTEXTS[:stop])
    waiting = [decision.id for decision in first.choose_batch(CONTEXTS[100 : 100 + stop // 10])]
    first.save(tmp_path / "bandit")
    second = Bandit.load(tmp_path / "bandit", maps())
    for bandit in first, second:
        bandit.learn_batch(waiting, [1] * len(waiting))
    assert serve(first, CONTEXTS[200:220]) == serve(second, CONTEXTS[200:220])
    assert first.weights() == second.weights()


def test_a_file_of_format_1_opens_whole():
    """It holds `router(memory=8)` after 150 rewards, and one pending decision."""
    bandit = Bandit.load(FORMAT_1, maps())
    bandit.learn("150-b5c4baa3", 1)
    assert bandit.policy.rounds == 151
    assert accuracy(bandit, CONTEXTS[500:540]) > 0.8


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"plain": nn.Identity()}, "with the map 'relu'"),
        (maps() | {"more": nn.Tanh()}, "without the map 'more'"),
        (maps() | {"relu": RandomReLU(24, seed=1)}, "'relu' is not the one"),
        (maps() | {"relu": RandomReLU(8)}, "'relu'"),
    ],
)
def test_other_maps_are_refused_by_name(saved, features, message):
    with pytest.raises(ValueError, match=message):
        Bandit.load(saved, features)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: torch.save({"code": print}, path), "not a saved bandit"),
        (
            lambda path: save_file(load_file(FORMAT_1), path, {"torchbandits_bandit": "4"}),
            "format 4",
        ),
    ],
)
def test_a_file_that_cannot_be_read_says_why(saved, spoil, message):
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        Bandit.load(saved, maps())


def test_a_kill_while_saving_leaves_the_old_file(saved):
    before = saved.read_bytes()
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, saved])
    assert killed.returncode == -signal.SIGKILL
    assert saved.read_bytes() == before


def test_a_changed_bit_is_noticed_anywhere_in_the_file(saved):
    whole = saved.read_bytes()
    for place in range(0, len(whole), len(whole) // 60):
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not a saved bandit|has format"):
            Bandit.load(saved, maps())


def test_saving_onto_a_link_replaces_its_target_and_keeps_the_mode(saved):
    link, bandit = saved.with_name("link"), router()
    link.symlink_to(saved.name)
    saved.chmod(0o640)
    bandit.choose(CONTEXTS[0])
    bandit.save(link)
    assert link.is_symlink()
    assert Bandit.load(saved, maps()).pending == 1
    assert stat.S_IMODE(saved.stat().st_mode) == 0o640


def test_a_new_file_gets_the_mode_of_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        router().save(tmp_path / "new")
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o640


def test_what_is_no_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a file"):
        router().save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
