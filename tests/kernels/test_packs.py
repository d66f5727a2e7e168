"""Packs, as a kernel sees them."""

import copy
import gc

import numpy as np
import pytest

from torchbandits.kernels.jit import serial_kernel
from torchbandits.kernels.packs import Pack


@serial_kernel
def add_up(held):
    for at, part in enumerate(held.parts):
        held.out[at] = part.values[1, -1] * held.settings.gain + part.counts * held.settings.on


def test_a_kernel_reads_every_kind_of_field_and_writes_to_the_callers_array():
    out = np.zeros(2)
    parts = [Pack(values=np.arange(2 * n, dtype="f").reshape(2, n), counts=n) for n in (3, 50)]
    held = Pack(parts=parts, settings=Pack(on=True, gain=0.5), out=out)
    del parts
    gc.collect()
    add_up(held)
    assert out.tolist() == [5 / 2 + 3, 99 / 2 + 50]


def test_what_a_kernel_would_misread_is_refused():
    with pytest.raises(ValueError, match="values is not contiguous"):
        Pack(values=np.zeros(4)[::2])
    with pytest.raises(ValueError, match="parts"):
        Pack(parts=[Pack(gain=1.0), Pack(gain=1)])
    with pytest.raises(TypeError, match="addresses"):
        copy.deepcopy(Pack(values=np.zeros(4)))
