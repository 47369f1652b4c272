"""Names are imported at their first use, whatever JAX is doing at the time."""

import pytest

import outsize as oz
from tests.storage.helpers import run_python


def test_the_names():
    assert set(dir(oz)) == {*oz.__all__, "__version__"}
    with pytest.raises(AttributeError, match="no attribute 'load'"):
        _ = oz.load


@pytest.mark.slow
def test_a_plain_call_imports_no_rewrite_cluster_or_other_format(tmp_path):
    script = """
        import sys, numpy as np, outsize as oz
        assert "outsize.disk" not in sys.modules
        np.save(sys.argv[1], np.arange(4.0))
        x = oz.open(sys.argv[1])
        assert oz.jit(lambda x: x.sum())(x) == 6 and x[np.arange(4) > 1].tolist() == [2, 3]
        parts = {"scaled", "bounded", "named", "cluster", "resuming", "reader", "safetensors"}
        print([name for name in sys.modules if name.startswith("outsize") and parts & {*name.split(".")}])
    """
    assert run_python(script, tmp_path / "x.npy").strip() == "[]"


@pytest.mark.slow
def test_a_first_use_while_tracing_changes_no_trace_and_no_cache():
    script = """
        import jax, outsize as oz

        @jax.jit
        def traced_once(x):
            print("traced", end=" ")

        def f(x):
            with jax.ensure_compile_time_eval():
                assert all(getattr(oz, name) for name in oz.__all__)
            return x

        traced_once(1)
        with jax.checking_leaks():
            assert not jax.make_jaxpr(f)(1.0).eqns
        traced_once(1)
        with oz.memory_budget("1MiB"):
            print(jax.numpy.sum(oz.DiskArray.from_numpy([1, 2])))
    """
    assert run_python(script) == "traced 3\n"
