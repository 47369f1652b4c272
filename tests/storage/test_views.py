"""Views of stored arrays read as NumPy's own."""

import numpy as np
import pytest

from outsize.storage import MemorySource, views
from tests.storage.helpers import assert_reads_as, sample

X = sample((6, 10, 4))


@pytest.mark.parametrize("axis", range(3))
def test_a_concatenation_with_empty_parts(axis):
    parts = [MemorySource(part.copy(), "x") for part in np.split(X, [0, 1, 1, 3, X.shape[axis]], axis)]
    assert_reads_as(views.Concatenation(parts, axis, X.dtype), X, boxes=30)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(240,), (15, 16), (2, 3, 5, 8)], ids=str)
def test_another_shape(order, shape):
    source = MemorySource(np.asarray(X, order=order), "x")
    assert_reads_as(views.reshaped(source, shape), X.reshape(shape), boxes=20)


def test_a_row():
    assert_reads_as(views.Row(MemorySource(X, "x"), 4), X[4])
