"""The kit's cache, and the merging of auxiliary outputs, beside those of `jax.extend.linear_util`."""

import gc
import weakref

import jax
import numpy as np
import pytest
from jax.extend import linear_util

from outsize import OutsizeError
from outsize.extend import memoize, merge_aux, transformation, transformation_with_aux
from outsize.ir.functions import UNNAMED


@transformation
def times(f, factor, x):
    return factor * f(x)


@transformation_with_aux
def with_sign(f, x):
    return f(x), np.sign(x)


@linear_util.transformation2
def jax_times(f, factor, x):
    return factor * f(x)


@linear_util.transformation_with_aux2
def jax_with_sign(f, store, x):
    store.store(np.sign(x))
    return f(x)


def wrapped(f):
    return linear_util.wrap_init(f, debug_info=UNNAMED)


def test_hits_misses_and_evictions_are_those_of_jax():
    missed, jax_missed, rng = [], [], np.random.default_rng(0)
    ours = memoize(lambda f, x: missed.append(x) or f(x))
    theirs = linear_util.cache(lambda f, x: jax_missed.append(x) or f.call_wrapped(x))
    functions = [lambda x: x + 1, lambda x: x * x]
    for turn in range(200):
        f, factor, x = functions[rng.integers(2)], int(rng.integers(2, 4)), int(rng.integers(-1, 2))
        (g, sign), (h, jax_sign) = with_sign(times(f, factor)), jax_with_sign(jax_times(wrapped(f), factor))
        assert (ours(g, x), sign(), missed) == (theirs(h, x), jax_sign(), jax_missed)
        if turn % 20 == 0:
            ours.evict(g if turn % 40 else f)
            theirs.evict_function(f)
    assert 12 < len(missed) < 100


def test_the_key_has_types_keywords_and_the_configuration():
    fresh = memoize(lambda f, *args, **kwargs: object())
    first = fresh(abs, 1, a=1, b=2)
    assert fresh(abs, 1, b=2, a=1) is first
    assert first not in [fresh(abs, 1.0, a=1, b=2), fresh(abs, 1, a=True, b=2), fresh(max, 1, a=1, b=2)]
    with jax.enable_x64(True):
        assert fresh(abs, 1, a=1, b=2) is not first
    fresh.cache_clear()
    assert fresh(abs, 1, a=1, b=2) is not first
    with pytest.raises(TypeError, match=r"'sizes'.*not hashable"):
        fresh(abs, sizes=[1])


@pytest.mark.slow
def test_functions_are_held_weakly_and_failures_are_not_kept():
    divisors = [1, 0]
    cached, f = memoize(lambda f: 1 / divisors.pop()), lambda x: x
    with pytest.raises(ZeroDivisionError):
        cached(times(f, 2))
    assert cached(times(f, 2)) == cached(times(f, 2)) == 1
    alive = weakref.ref(f)
    del f
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("called", [[0], [1], [], [0, 1]])
def test_exactly_one_auxiliary_output_is_merged(called):
    ours, theirs = [with_sign(abs) for _ in range(2)], [jax_with_sign(wrapped(abs)) for _ in range(2)]
    for i in called:
        assert ours[i][0](-i) == theirs[i][0].call_wrapped(-i)
    if len(called) == 1:
        assert merge_aux(ours[0][1], ours[1][1]) == linear_util.merge_linear_aux(theirs[0][1], theirs[1][1])
    else:
        with pytest.raises(OutsizeError, match="both are" if called else "neither is"):
            merge_aux(ours[0][1], ours[1][1])


def test_a_hit_restores_which_output_was_filled():
    run_if = memoize(lambda f, wanted: f(-2) if wanted else None)
    for _ in range(2):
        (f, first), (g, second) = with_sign(abs), with_sign(abs)
        assert (run_if(f, False), run_if(g, True), merge_aux(first, second)) == (None, 2, (False, -1))
    with pytest.raises(TypeError, match="without calling"):
        merge_aux(1, second)
