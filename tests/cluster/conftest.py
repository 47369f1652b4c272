import contextlib

import numpy as np
import pytest
from distributed import Client, LocalCluster

import outsize as oz
from tests.resume.programs import data


@contextlib.contextmanager
def local_client(**options):
    """A cluster that listens on loopback only."""
    listening = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(**listening, **options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def two_workers():
    with local_client(n_workers=2, threads_per_worker=1, memory_limit="4GiB") as client:
        client.wait_for_workers(2, timeout=120)
        yield client


client = pytest.fixture(two_workers, scope="package", name="client")
# For tests that kill a worker, since Dask does not always bring it back.
own_client = pytest.fixture(two_workers, name="own_client")


@pytest.fixture
def x(tmp_path):
    np.save(tmp_path / "x.npy", data(20_001))
    return oz.open(tmp_path / "x.npy")
