"""What a notebook shows."""

from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import tqdm.auto

import outsize as oz


def parsed(shown):
    return ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")


def test_a_plan_and_a_profile_are_tables_of_what_they_print():
    f, x = (
        oz.jit(lambda x: (x - x.mean()).max(0), budget="1MiB"),
        oz.DiskArray.from_numpy(np.ones((99_000, 8), "f4")),
    )
    for shown in (f.explain(x), f.profile(x)):
        rows = [" ".join(row.itertext()).split() for row in parsed(shown).iter("tr")]
        assert len(rows) == 3 and rows == [line.split() for line in str(shown).splitlines()[1:]]
        assert parsed(shown).findtext("p") == str(shown).splitlines()[0]


def test_only_a_small_array_shows_its_values(tmp_path):
    np.save(path := tmp_path / "a&b.npy", small := np.arange(6).reshape(2, 3))
    x = oz.open(path)
    assert parsed(x).findtext("pre") == str(small) and str(path) in parsed(x).itertext()
    assert parsed(oz.DiskArray.from_numpy(np.ones(5000))).find("pre") is None
    path.unlink()
    assert "deleted" in parsed(x).findtext("pre")


def test_a_while_loop_shows_its_iterations(monkeypatch):
    seen = []

    class Bar(tqdm.auto.tqdm):
        def update(self, n):
            super().update(n)
            seen.append((self.total, self.n))

    def f(x):
        _, level = jax.lax.while_loop(
            lambda s: s[0] < 5, lambda s: (s[0] + 1, jnp.abs(x - s[1]).mean()), (0, 0.0)
        )
        return jnp.sin(x * level).max()

    monkeypatch.setattr(tqdm.auto, "tqdm", Bar)
    oz.jit(f, budget="1MiB", progress=True)(oz.DiskArray.from_numpy(np.ones((99_000, 8), "f4")))
    assert list(dict.fromkeys(n for total, n in seen if total is None)) == [0, 1, 2, 3, 4, 5]
    assert seen[-1][1] / seen[-1][0] > 0.99
