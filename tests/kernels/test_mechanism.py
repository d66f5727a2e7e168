"""The switch, the cache on disk, and the threads."""

import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torchbandits
from tests.kernels.dense import learn_rows
from torchbandits import kernels
from torchbandits.estimators import Ridge
from torchbandits.kernels import NOTICE, jit


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, **options
    )


def test_only_plain_cpu_tensors_reach_the_kernels():
    class Marked(torch.Tensor):
        pass

    plain = torch.ones(1)
    assert kernels.applies(plain, None)
    others = (
        plain.half(),
        plain.to("meta"),
        plain.as_subclass(Marked),
        plain.clone().requires_grad_(),
    )
    assert not any(kernels.applies(plain, other) for other in others)
    with kernels.use_kernels(False):
        assert not kernels.applies(plain)
    assert kernels.applies(plain)


@pytest.mark.parametrize(
    ("variable", "value", "wanted"),
    [
        pytest.param("TORCHBANDITS_KERNELS", "0", "", marks=pytest.mark.slow),
        ("NUMBA_DISABLE_JIT", "1", "use_kernels(True);"),
    ],
)
def test_numba_stays_unloaded_on_import_and_where_a_variable_says_so(variable, value, wanted):
    code = (
        "import sys; from torchbandits import Bandit; from torchbandits.kernels import use_kernels;"
        f"{wanted}b = Bandit([0, 1]); b.learn(b.choose([0.5]).id, 1); print('numba' in sys.modules)"
    )
    assert python(code, env=os.environ | {variable: value}).stdout == "False\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A package of one kernel. Calling it says what that returns, and whether it was compiled."""
    monkeypatch.setattr(jit, "PACKAGE", tmp_path)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    (tmp_path / "other.py").write_text("")
    source = '"""\nfrom torchbandits.kernels.other import helper\n"""\ndef one():\n    return 1\n'
    (tmp_path / "one.py").write_text(source)

    def compiles():
        jit._sources.cache_clear()
        one = jit.kernel(runpy.run_path(str(tmp_path / "one.py"))["one"])
        assert one() == 1
        return bool(one.stats.cache_misses)

    return compiles


def test_a_kernel_is_compiled_once_with_one_line_and_again_after_a_change(
    install, tmp_path, capsys
):
    jit._announce.cache_clear()
    assert [install(), install()] == [True, False]
    (tmp_path / "other.py").write_text("changed = True")
    assert [install(), install()] == [True, False]
    for stored in (tmp_path / "__pycache__").iterdir():
        stored.write_bytes(stored.read_bytes()[:-9] + bytes(9))
    assert [install(), install()] == [True, False]
    assert capsys.readouterr().err == NOTICE


def test_a_read_only_install_falls_back_on_the_users_folder_and_then_on_none(install, tmp_path):
    (tmp_path / "__pycache__").touch()  # unlike permissions, a file in the way stops root too
    assert [install(), install()] == [True, False]
    shutil.rmtree(tmp_path / "user")
    (tmp_path / "user").touch()
    assert [install(), install()] == [True, True]


@pytest.mark.slow
def test_a_bandit_decides_in_a_read_only_copy_of_the_package(tmp_path):
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(torchbandits.__file__).parent, tmp_path / "torchbandits", ignore=skipped)
    (tmp_path / "torchbandits/kernels/__pycache__").touch()
    code = "from torchbandits import Bandit; b = Bandit(['a', 'b']); b.learn(b.choose([1.0]).id, 1)"
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "user"), "NUMBA_CACHE_DIR": ""}
    lines = [python(code, cwd=tmp_path, env=env).stderr.count(NOTICE) for _ in range(2)]
    assert lines == [1, 0]
    assert list((tmp_path / "user").rglob("*.kernel"))


def test_ranges_run_at_once_cover_all_and_pass_errors_on(threads):
    threads(2)
    meeting, seen = threading.Barrier(2, timeout=60), []

    def kernel(start, stop, divisor):
        meeting.wait()
        seen.extend(range(start, stop))
        return 1 / (start - divisor)

    assert kernels.in_threads(kernel, 7, 100, -1) == 1
    assert sorted(seen) == list(range(7))
    with pytest.raises(ZeroDivisionError):
        kernels.in_threads(kernel, 7, 100, 3)


def estimate(_=None):
    model = Ridge(2, batch_shape=(50,))
    learn_rows(model, torch.ones(9, 50, 2), torch.ones(9, 50))
    return model.theta.tolist()


def test_python_threads_and_forked_children_share_the_kernels(threads):
    expected = estimate()
    threads(2)
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(estimate, range(6))) == [expected] * 6
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(estimate).get(timeout=120) == expected


def summed():
    return float(torch.ones(1_000_000).sum())


def test_a_child_does_not_wait_for_the_threads_of_its_parents_torch():
    torch.set_num_threads(2)
    try:
        summed()
        with multiprocessing.get_context("fork").Pool(1) as child:
            assert child.apply_async(summed).get(timeout=30) == 1e6
    finally:
        torch.set_num_threads(1)
