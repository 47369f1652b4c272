"""Continuing from every point at which a run can save."""

import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import outsize as oz
from outsize.engine import options, settings
from tests.resume import programs
from tests.resume.programs import BUDGET, assert_close, bits, data


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "f",
    [
        programs.standardise,
        programs.carries,
        programs.pairs,
        programs.sorted_rows,
        programs.while_loop,
        programs.nested_loops,
        programs.rows_as_carries,
        programs.updates_in_place,
        pytest.param(programs.factorisations, marks=pytest.mark.slow),
        pytest.param(programs.jacobi_sweeps, marks=pytest.mark.slow),
    ],
)
def test_a_run_interrupted_after_every_save_gives_the_same_bits(f, x, tmp_path, interrupter):
    resumable = oz.jit(f, budget=BUDGET, resume=tmp_path / "state")
    resumable(x)
    saves, tiles = interrupter.saves, interrupter.tiles
    assert saves >= 8

    interrupter.tiles = 0
    for _ in range(saves - 1):
        assert interrupter.attempt(2, resumable, x) is None
    result = interrupter.attempt(2, resumable, x)
    assert interrupter.tiles <= 2 * tiles

    assert bits(result) == bits(oz.jit(f, budget=BUDGET)(x))
    assert_close(result, jax.jit(f)(data()))
    assert os.listdir(tmp_path / "state") == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["z.npy", "z.zarr"])
def test_an_output_appears_only_when_whole(name, x, tmp_path, interrupter):
    spaces = (tmp_path / name, None, None)
    resumable = oz.jit(programs.standardise, budget="4MiB", out_spaces=spaces, resume=tmp_path / "state")
    np.save(tmp_path / "long.npy", data(200_001))
    x, attempts = oz.open(tmp_path / "long.npy"), 0
    while interrupter.attempt(6, resumable, x) is None:
        attempts += 1
        assert sorted(os.listdir(tmp_path)) == ["long.npy", "state", "x.npy"]
    assert attempts > 1
    assert_close(oz.open(tmp_path / name), programs.standardise(jnp.asarray(data(200_001)))[0])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("can_link", [True, False])
def test_results_outlast_the_state_and_other_files_stay(can_link, x, tmp_path, interrupter, monkeypatch):
    def across_disks(*paths):
        raise OSError("Invalid cross-device link")

    if not can_link:
        monkeypatch.setattr(os, "link", across_disks)
    (tmp_path / "outsize-resume-notes.bin").write_text("mine")
    resumable = oz.jit(programs.standardise, budget=BUDGET, resume=tmp_path)
    assert interrupter.attempt(9, resumable, x) is None
    result = resumable(x)
    gc.collect()
    assert sorted(os.listdir(tmp_path)) == ["outsize-resume-notes.bin", "x.npy"]
    assert isinstance(result[0], oz.DiskArray)
    assert_close(result, jax.jit(programs.standardise)(data()))


@pytest.mark.slow
def test_a_loop_keeps_only_the_files_that_it_still_needs(x, tmp_path, interrupter):
    def f(x):
        return jax.lax.fori_loop(0, 30, lambda i, y: y - y.mean(0) / 2, x)

    assert interrupter.attempt(150, oz.jit(f, budget=BUDGET, resume=tmp_path / "state"), x) is None
    assert sum(path.stat().st_size for path in (tmp_path / "state").iterdir()) < 2.2 * data().nbytes


@pytest.mark.slow
def test_the_stored_plan_outranks_another_default_budget_and_core_count(
    x, tmp_path, interrupter, monkeypatch
):
    f = programs.standardise
    first = oz.jit(f, budget=BUDGET, resume=tmp_path / "state")
    expected, plan = bits(first(x)), str(first.explain(x))
    assert interrupter.attempt(5, first, x) is None

    with pytest.raises(oz.BudgetError, match="planned for a budget of 65536 bytes"):
        oz.jit(f, budget="32KiB", resume=tmp_path / "state")(x)
    monkeypatch.setattr(options, "_cores", lambda: 7)
    monkeypatch.setattr(settings, "_default_budget", lambda: 20_000)
    second = oz.jit(lambda x: f(x), resume=tmp_path / "state")
    assert str(second.explain(x)) == plan
    continued, afresh = second(x), second(x)
    monkeypatch.undo()
    assert bits(continued) == expected != bits(afresh)


def test_64_bit_state_is_kept_whole(tmp_path, interrupter):
    with jax.enable_x64(True):
        numbers = np.arange(80_000) + 2**40
        resumable = oz.jit(lambda x: x.sum(), budget=BUDGET, resume=tmp_path)
        assert interrupter.attempt(3, resumable, oz.DiskArray.from_numpy(numbers)) is None
        assert int(resumable(oz.DiskArray.from_numpy(numbers))) == numbers.sum()


def test_a_custom_operation_starts_again_and_is_known_by_its_options(x, tmp_path, interrupter):
    presses = [KeyboardInterrupt]

    class AddTwice(oz.CustomOp):
        def __init__(self, scale):
            self.scale = scale

        def output_type(self, x):
            return x

        def memory(self, x):
            return 2**14

        def forward(self, out, x):
            for turn in range(2):
                for first in range(0, len(x), 100):
                    out[first : first + 100] += self.scale * x[first : first + 100]
                if presses and not turn:
                    raise presses.pop()

    def resumable(scale):
        op = oz.make_op(AddTwice, scale=scale)
        return oz.jit(lambda x: op(x - x.mean(0)), budget=BUDGET, resume=tmp_path / "state")

    with pytest.raises(KeyboardInterrupt):
        resumable(3)(x)
    with pytest.raises(oz.StorageError, match="different program"):
        resumable(4)(x)
    assert_close(resumable(3)(x), 6 * (data() - data().mean(0)))
