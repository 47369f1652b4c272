import os
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from outsize.engine import settings
from tests.engine.helpers import assert_same, normal, on_disk, suggested_budget

X = normal(5000, 6)


def test_pytrees_keywords_and_static_arguments():
    @oz.jit(budget="32KiB", static_argnames="axis")
    def f(data, axis, *, scale):
        return {"total": (data["x"] * scale).sum(axis), "none": None}

    assert_same(f({"x": on_disk(X)}, 0, scale=2.0), {"total": 2 * X.sum(0), "none": None})


def test_as_a_method():
    class Model:
        @oz.jit(budget="32KiB", static_argnums=0)
        def total(self, x):
            return x.sum(0)

    assert_same(Model().total(on_disk(X)), X.sum(0))
    assert Model().total.explain(on_disk(X)).bytes_read == X.nbytes


@pytest.mark.parametrize("kind", ["numpy", "fortran", "jax", "memmap", "closed over"])
def test_every_kind_of_argument(kind, tmp_path):
    np.save(tmp_path / "x.npy", X)
    if kind == "closed over":
        x = oz.open(tmp_path / "x.npy")
        assert_same(oz.jit(lambda w: (x * w).sum(0), budget="32KiB")(2.0), 2 * X.sum(0))
        return
    makers = {"numpy": np.array, "fortran": np.asfortranarray, "jax": jnp.asarray}
    x = makers[kind](X) if kind in makers else np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_same(oz.jit(lambda x: x.sum(0), budget="32KiB")(x), X.sum(0))


def test_a_second_call_on_other_files_neither_traces_nor_compiles(compilations):
    traces = []
    f = oz.jit(lambda x: traces.append(1) or (x - x.mean(0)), budget="32KiB")
    first, second = on_disk([X, X + 1])
    f(first)
    compilations.clear()
    assert_same(f(second), X - X.mean(0))
    assert (traces, compilations) == ([1], [])
    assert f.explain(first) is f.explain(second)


def test_identical_layers_compile_once(compilations):
    def count(depth):
        weights = on_disk([normal(64, 64 + depth, seed=i) for i in range(depth)])
        compilations.clear()
        oz.jit(lambda weights: [jnp.tanh(w).sum(0) for w in weights], budget="64KiB")(weights)
        return len(compilations)

    assert count(12) <= count(3) + 1


def test_passes_that_differ_only_in_which_result_they_give_share_a_kernel(compilations):
    def count(depth):
        arrays = [normal(256, 64 + depth, seed=i) for i in range(depth)]
        files = on_disk(arrays)
        compilations.clear()
        got = oz.jit(lambda arrays: [jnp.tanh(w) for w in arrays], budget="64KiB")(files)
        compiled = len(compilations)
        assert_same(got, [np.tanh(w) for w in arrays])
        return compiled

    assert count(12) <= count(3) + 1


def test_the_persistent_cache_serves_kernels_that_compile_quickly(tmp_path):
    program = """if True:
        import jax, numpy as np, outsize as oz
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
        oz.jit(lambda x: (x * x).sum(0), budget="64KiB")(np.ones((4096, 16), np.float32))
        assert jax.config.jax_persistent_cache_min_compile_time_secs == 1
        print(events.count("cache_misses"), events.count("cache_hits"))
    """
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_PERSISTENT")}
    env["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "cache")
    first, second = (subprocess.check_output([sys.executable, "-c", program], env=env).split() for _ in "12")
    assert int(first[0]) > 0 and second == first[::-1]


def test_under_an_outer_trace_it_is_jax_jit():
    f = oz.jit(lambda x: (x**2).sum(), budget=2048)
    assert_same(jax.jit(jax.vmap(jax.grad(f)))(X), 2 * X)


def test_work_that_fits_may_take_donated_buffers():
    x = jnp.ones(100)
    assert_same(
        oz.jit(lambda n, x: x * n, static_argnums=0, donate_argnums=1)(2, x), np.full(100, 2, np.float32)
    )
    assert x.is_deleted()


def test_results_go_to_their_spaces(tmp_path):
    spaces = ("device", "host", "disk", tmp_path / "out.npy", {"a": tmp_path / "tree.safetensors"})
    f = oz.jit(lambda x: (x[0], x[1], x[2], x + 1, {"a": [x, x.sum(0)]}), budget="64KiB", out_spaces=spaces)
    device, host, disk, written, tree = f(on_disk(X))
    assert isinstance(device, jax.Array) and not isinstance(device, oz.DiskArray)
    assert type(host) is np.ndarray
    assert isinstance(disk, oz.DiskArray)
    assert_same([device, host, disk, written], [*X[:3], X + 1])
    assert_same(np.load(tmp_path / "out.npy"), X + 1)
    assert_same([tree["a"], oz.open(tmp_path / "tree.safetensors")], [[X, X.sum(0)]] * 2)


def test_default_spaces_follow_size_and_the_operands_shapes():
    f = oz.jit(lambda w, x: (w * 2, x.sum(0), x[1:], x.sum()), budget="64KiB")
    kinds = [isinstance(result, oz.DiskArray) for result in f(*on_disk([np.ones((2, 2), np.float32), X]))]
    assert kinds == [True, False, True, False]


@pytest.mark.parametrize("spaces", ["out.npy", ("disk", "disk", "disk"), 3])
def test_bad_spaces_are_refused(spaces):
    with pytest.raises(oz.OutsizeError, match="out_spaces"):
        oz.jit(lambda x: (x, x), out_spaces=spaces)(X)


def test_results_too_large_for_memory_are_refused():
    with pytest.raises(oz.BudgetError, match="out_spaces"):
        oz.jit(lambda x: x + 1, budget="32KiB", out_spaces="device")(on_disk(X))


@pytest.mark.parametrize("budget", ["lots", "", "1 GB!", -1, 0, float("nan"), True, [1]])
def test_a_budget_that_is_no_size_is_refused(budget):
    with pytest.raises(oz.BudgetError, match="not a size"):
        oz.jit(jnp.sum, budget=budget)


@pytest.mark.parametrize(
    ("text", "size"), [("1GB", 10**9), ("512 mib", 2**29), ("1.5KiB", 1536), (2e3, 2000)]
)
def test_sizes(text, size):
    assert oz.jit(jnp.sum, budget=text).explain(X[0]).budget == size


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("f", "budget", "kind", "message"),
    [
        (lambda x: x.sum(), 10, oz.BudgetError, "too small"),
        (
            lambda x: jax.pure_callback(np.cumsum, x[:, 0], x[:, 0]),
            "16KiB",
            oz.UnsupportedError,
            r"`pure_callback` at .*test_jit.py:\d+.* KiB",
        ),
    ],
)
def test_a_refusal_names_a_budget_that_works(f, budget, kind, message):
    with pytest.raises(kind, match=message) as refusal:
        oz.jit(f, budget=budget)(on_disk(X))
    assert_same(oz.jit(f, budget=suggested_budget(refusal.value))(on_disk(X[:])), jax.jit(f)(X), 1e-3)


@pytest.mark.parametrize("place", [on_disk, np.asarray])
def test_wide_types_narrow_as_in_jax_but_never_wrap(place):
    assert_same(oz.jit(lambda x: x + 1)(place(X.astype(np.float64))), X + 1)
    assert_same(oz.jit(jnp.sum)(place(np.arange(5))), np.int32(10))
    with pytest.raises(oz.OutsizeError, match="jax_enable_x64"):
        oz.jit(jnp.sum)(place(np.array([1, 2**40])))


def test_an_interrupt_leaves_no_files(tmp_path):
    has_stopped = threading.Event()

    def interrupt():
        while not has_stopped.is_set():  # Python drops a Ctrl-C that comes during a finaliser
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            has_stopped.wait(10)

    def f(x):
        y = jnp.sort(x, 0)
        jax.debug.callback(lambda _: threading.Timer(0.05, interrupt).start(), y.sum())
        return jax.lax.fori_loop(0, 10**6, lambda _, z: z + y.max(0), y)

    x = on_disk(X)
    before = sorted(settings.current().scratch.directory.glob(f"{x._stored().path.parent.name}/*"))
    with pytest.raises(KeyboardInterrupt):
        oz.jit(f, budget="64KiB", out_spaces=tmp_path / "out.npy")(x)
    has_stopped.set()
    assert os.listdir(tmp_path) == []
    assert set(x._stored().path.parent.iterdir()) <= set(before)


def test_a_file_that_changed_is_an_error(tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = oz.open(tmp_path / "x.npy")
    os.truncate(tmp_path / "x.npy", 1000)
    with pytest.raises(oz.StorageError, match=r"x\.npy"):
        oz.jit(jnp.sum, budget="32KiB")(x)


def test_a_full_scratch_space_is_reported_before_the_run(tmp_path):
    heard = []
    f = oz.jit(lambda x: jax.debug.callback(heard.append, 1) or x + 1)
    with (
        oz.memory_budget("32KiB", scratch_limit="10KiB"),
        pytest.raises(oz.StorageError, match="117 KiB needed"),
    ):
        f(X)
    assert heard == []


@pytest.mark.parametrize("progress", [None, True])
def test_progress_shows_only_when_asked_or_watched(progress, capsys):
    oz.jit(lambda x: x - x.mean(0), budget="32KiB", progress=progress)(on_disk(X))
    shown = capsys.readouterr()
    assert shown.out == ""
    assert ("B/s" in shown.err) if progress else shown.err == ""


@pytest.mark.slow
def test_truncation_during_a_pass_is_an_error_and_no_crash(tmp_path):
    script = """
import gc, os, threading, jax.numpy as jnp, numpy as np, outsize as oz
gc.disable()
f = oz.jit(lambda x: jnp.sin(jnp.sin(jnp.sin(x))).sum(), budget="16MiB")
for delay in (0.01, 0.02, 0.03, 0.05, 0.08):
    np.save("x.npy", np.ones(2**23, np.float32))
    f(x := oz.open("x.npy"))
    (timer := threading.Timer(delay, os.truncate, ("x.npy", 4096))).start()
    try:
        while True:
            f(x)
    except oz.StorageError as error:
        print("x.npy" in str(error))
    timer.join()
    os.close(os.open("x.npy", os.O_WRONLY | os.O_NONBLOCK))  # fails while a tile's lease is left behind
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 5)
