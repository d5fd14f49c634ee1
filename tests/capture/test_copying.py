import importlib.util
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibwire.capture import copying

_SPEC = importlib.util.spec_from_file_location("copying", Path(copying.__file__).with_name("copying.py"))
interpreted = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(interpreted)

numbers = st.integers(0, 12) | st.sampled_from([-1, 2**63 - 1, -(2**63)])


@pytest.mark.parametrize("module", [copying, interpreted], ids=["installed", "interpreted"])
@given(st.binary(max_size=20), st.integers(0, 20), st.lists(st.tuples(numbers, numbers, numbers), max_size=3))
def test_ranges_are_copied_or_refused(module, source, target_size, ranges):
    starts, sizes, offsets = (each.copy().data for each in np.array(ranges, np.int64).reshape(-1, 3).T)
    target, expected = bytearray(target_size), bytearray(target_size)
    for start, size, offset in ranges:
        if min(start, size, offset) < 0 or start + size > len(source) or offset + size > target_size:
            with pytest.raises(ValueError, match="outside"):
                module.copy_ranges(memoryview(source), starts, sizes, memoryview(target), offsets)
            break
        expected[offset : offset + size] = source[start : start + size]
    else:
        module.copy_ranges(memoryview(source), starts, sizes, memoryview(target), offsets)
    assert target == expected
