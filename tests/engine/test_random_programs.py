import random

import jax
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import outsize as oz
from tests.engine.helpers import assert_same, on_disk, suggested_budget
from tests.engine.programs import random_program


@pytest.mark.slow
@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=True), st.sampled_from([8192, 16384, 65536]))
def test_random_programs_match_jax(rng, budget):
    f, arguments, _ = random_program(rng, most_elements=10_000)
    files = on_disk(arguments)
    try:
        (jitted := oz.jit(f, budget=budget)).explain(*files)
    except (oz.BudgetError, oz.UnsupportedError) as error:
        assert budget < 65536 or jax.default_backend() != "cpu", error  # cuSOLVER wants 400 KiB
        jitted = oz.jit(f, budget=suggested_budget(error))
    assert_same(jitted(*files), jax.jit(f)(*arguments), 1e-3, least_scale=1)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(8))
def test_random_programs_in_tiles_of_one_row(one_row_tiles, seed):
    f, arguments, _ = random_program(random.Random(seed), lengths=[97], most_elements=3000)
    got = oz.jit(f, budget=32768, out_spaces="disk")(*on_disk(arguments))
    assert_same(got, jax.jit(f)(*arguments), 1e-3, least_scale=1)
