"""Any context or arm that a bandit takes, for property tests."""

import datetime as dt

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

ZONES = st.sampled_from([None, dt.UTC, dt.timezone(dt.timedelta(hours=-5.5))])
moments = st.datetimes(timezones=ZONES) | st.times(timezones=ZONES)
moments = moments.map(lambda moment: moment.replace(fold=0)) | st.dates() | st.timedeltas()
keys = st.sampled_from(["a", "a.b", "set", "dict", "date", "float32"])  # some name types
nested = st.recursive(
    cells | moments | st.sets(texts, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(keys, inner, max_size=2)
    ),
    max_leaves=4,
)
nested_rows = st.dictionaries(keys, nested, max_size=3)


def assert_same(found, given):
    assert type(found) is type(given)
    if isinstance(given, np.ndarray):
        np.testing.assert_array_equal(found, given, strict=True)
    elif isinstance(given, dict):
        assert found.keys() == given.keys()
        for name, cell in given.items():
            assert_same(found[name], cell)
    elif isinstance(given, list | tuple):
        for one, other in zip(found, given, strict=True):
            assert_same(one, other)
    elif isinstance(given, set):
        assert found == given
    else:
        assert repr(found) == repr(given)
