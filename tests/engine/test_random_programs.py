import jax
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import outsize as oz
from tests.engine.helpers import assert_same, on_disk, suggested_budget
from tests.engine.programs import random_program


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=True), st.sampled_from([2048, 4096, 8192, 16384, 65536]))
def test_random_programs_match_jax(rng, budget):
    f, arguments, _ = random_program(rng)
    files = on_disk(arguments)
    try:
        plan = (jitted := oz.jit(f, budget=budget)).explain(*files)
    except (oz.BudgetError, oz.UnsupportedError) as error:
        assert budget < 65536, error
        plan = (jitted := oz.jit(f, budget=suggested_budget(error))).explain(*files)
    assert plan.peak_memory <= plan.budget
    assert_same(jitted(*files), jax.jit(f)(*arguments), 1e-3, least_scale=1)
