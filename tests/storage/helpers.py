"""Reading and writing whole arrays, and holding a source to its contract."""

import contextlib
import os
import pickle
import subprocess
import sys
import textwrap

import jax
import numpy as np

from outsize.storage import Output


def sample(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).integers(0, 100, shape)
    return np.asarray(values % 2 if np.dtype(dtype) == bool else values).astype(dtype)


@contextlib.contextmanager
def few_descriptors(count):
    """Lower the soft limit on open files, on POSIX."""
    import resource

    limits, set_limits = resource.getrlimit(resource.RLIMIT_NOFILE), resource.setrlimit
    set_limits(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + count, limits[1]))
    try:
        yield
    finally:
        set_limits(resource.RLIMIT_NOFILE, limits)


def load(source, dtype=None):
    out = np.empty(source.shape, dtype or source.dtype)
    source.read((0,) * out.ndim, out)
    return out


def save(path, tree, **options):
    with Output(path, tree, **options) as output:
        for sink, leaf in zip(output.sinks, jax.tree.leaves(tree), strict=True):
            sink.write((0,) * leaf.ndim, leaf)
        return output.publish()


def random_box(rng, shape):
    edges = [(0, n) if rng.random() < 0.3 else sorted(rng.integers(0, n + 1, 2).tolist()) for n in shape]
    return tuple(low for low, _ in edges), (*(slice(*edge) for edge in edges), ...)


def assert_same(got, want):
    assert (got.shape, got.dtype.name) == (want.shape, want.dtype.name)
    if want.dtype.isbuiltin == 2 or want.dtype.kind == "V":  # NumPy cannot compare their NaNs
        assert got.tobytes() == want.tobytes()
    else:
        np.testing.assert_array_equal(got, want)


def assert_reads_as(source, want, boxes=8):
    """Every way of reading gives ``want``, from the source and from a pickled copy."""
    rng = np.random.default_rng(1)
    assert source.dtype.isnative
    assert sorted(source.layout.order) == list(range(want.ndim))
    assert_same(load(source), want)
    copy = pickle.loads(pickle.dumps(source))
    assert_same(load(copy), want)
    assert hash(copy.identity()) == hash(source.identity())
    source.check()
    for trial in range(boxes):
        start, place = random_box(rng, want.shape)
        size = want[place].shape
        source.prefetch(start, size)
        padded = np.zeros([n + 1 for n in size], source.dtype, "CF"[trial % 2])
        out = padded[(*map(slice, size), ...)] if trial % 3 else np.zeros(size, source.dtype)
        source.read(start, out)
        assert_same(out, want[place])
        if loan := source.lend(start, size):
            assert loan.array.ctypes.data % 64 == 0 and not loan.array.flags.writeable
            assert_same(loan.array, want[place])
            loan.release()
        if want.ndim:
            rows = np.flatnonzero(rng.random(len(want)) < (0.01, 0.3, 0.95)[trial % 3])
            out = np.zeros((len(rows), *size[1:]), source.dtype)
            source.take(rows, start[1:], out)
            assert_same(out, want[(rows, *place[1:])])
            if trial < 2:
                assert_gathers(source, want, np.resize(rows[::-1], len(rows) * 3 // 2))


def assert_gathers(source, want, rows):
    order, out = rows.argsort(), np.zeros((len(rows), *want.shape[1:]), source.dtype)
    source.gather(rows[order], order, out)
    assert_same(out, want[rows])


def _command(script, arguments):
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]


def python(script, *arguments):
    """Start a script in another process, with pipes to and from it."""
    pipe = subprocess.PIPE
    return subprocess.Popen(_command(script, arguments), stdin=pipe, stdout=pipe, text=True)


def run_python(script, *arguments):
    result = subprocess.run(_command(script, arguments), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
