import os
import threading
from functools import partial

import dask
import numba
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal

import fastnmm as nm
from fastnmm._engine import blas


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((50_000,), 7001), ((30, 40, 50), (7, -1, -1)), ((30, 40, 50), (7, 9, 20)), ((9,), ((4, 0, 5),)), (10**6, 1e5)],
)
def test_the_lazy_stream(shape, chunks):
    options = {"sigma": 2, "rng": 4, "start": 99, "dtype": np.float32}
    assert_array_equal(nm.normal(shape, chunks=chunks, **options).compute(), nm.normal(shape, **options), strict=True)
    assert not np.array_equal(*dask.compute(*(nm.normal(shape, chunks=chunks, rng=seed) for seed in (1, 2))))


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        yield client


def die_once(marker):
    """Kills the first worker process that gets here."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return
    os._exit(1)


@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_simulations_on_a_cluster(client, tmp_path, killed):
    def mine(z):
        if killed and z[0] > 2.5 and os.getpid() != here:
            die_once(tmp_path / "dead")
        return z / 2

    here, run = (
        os.getpid(),
        partial(nm.simulate_risk, {"ours": nm.sure_shrink, "mine": mine}, np.zeros(500), 1, replicates=3000, rng=2),
    )
    np.testing.assert_equal(run(client=client).losses, run().losses)
    assert (tmp_path / "dead").exists() == killed
    for n, size in (3e8, 2), (10, 10**6):
        assert_array_equal(nm.gaussian_max(n, size=size, rng=1, client=client), nm.gaussian_max(n, size=size, rng=1))
    assert not any(
        client.run(lambda: [thread for thread in map(str, threading.enumerate()) if "fastnmm" in thread]).values()
    )
    with pytest.raises(ZeroDivisionError):
        nm.simulate_risk(lambda z: 1 // 0, [0.0], 1, client=client)


def test_every_option_gives_the_same_result_on_a_cluster(client):
    losses = {
        "worst": lambda estimate, mu: np.abs(estimate - mu).max(),
        "bias": lambda estimate, mu: estimate[0] - mu[0],
    }
    study = partial(nm.simulate_risk, {"ours": nm.james_stein, "raw": np.positive}, replicates=200, rng=0)
    cov = 0.5 + 0.5 * np.eye(40)
    for run in [
        partial(nm.simulate_risk, numba.njit(lambda z: z / 2), np.ones(40), 1, rng=0),
        partial(study, np.ones(40), cov=cov),
        partial(study, lambda rng: rng.random(40), cov=cov, noise=lambda rng, n: rng.laplace(size=n), loss=losses),
        partial(
            nm.simulate_risk,
            # A product's bits depend on its shape, which we fix, and on BLAS's threads, which the user does.
            {"randomised": lambda z, rng: z * rng.random(), "rows": lambda z, axis: blas.product(z, cov)},
            mu=lambda rng, replicates: rng.random((replicates, 40)),
            sigma=lambda rng, mu: 1 + mu,
            start=33,
            rng=0,
        ),
        partial(nm.simulate_risk, nm.james_stein, np.ones(40), 1, start=33, rng=0),
    ]:
        for options in {"client": client}, {"workers": 3}:
            np.testing.assert_equal(run(**options).losses, run().losses)
    for form in {"cov": cov}, {"factor": cov[:, :9]}, {"autocov": 0.9 ** np.arange(400)}:
        peaks = partial(nm.correlated_max, size=10_000, rng=0, **form)
        assert_array_equal(peaks(client=client), peaks())
