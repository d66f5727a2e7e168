"""Any context or arm that a bandit takes, for property tests."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

AWKWARD = ["01234", "NA", "none", "null", "$5", "1", "1.0", "4+", " a", "a ", "", "'", '"', "=1+1"]
AWKWARD += ["a\0b", "a\0c", "a\r\nb", "\ud800", "a;b", "a\tb", "{}", "true", "text", "0", "\ufeff"]

texts = st.sampled_from(AWKWARD) | st.text(max_size=6) | st.text("01.,-e'\" \\", max_size=4)
arms = texts | st.integers()
cells = st.none() | st.booleans() | arms | st.floats(allow_nan=False, allow_infinity=False)
rows = st.dictionaries(texts, cells, max_size=4)
tensors = arrays.arrays(
    st.sampled_from(["bool", "uint8", "int64", "float16", "float32", "float64"]),
    arrays.array_shapes(max_dims=3, max_side=3),
    elements={"allow_nan": False, "allow_infinity": False},
)
contexts = st.none() | texts | rows | tensors


def assert_same(found, given):
    assert type(found) is type(given)
    if isinstance(given, np.ndarray):
        np.testing.assert_array_equal(found, given, strict=True)
    elif isinstance(given, dict):
        assert found.keys() == given.keys()
        for name, cell in given.items():
            assert_same(found[name], cell)
    else:
        assert repr(found) == repr(given)
