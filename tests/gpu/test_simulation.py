"""Whole studies on a GPU, and what simulations and correlated maxima ask of it at their real sizes."""

import itertools
import tracemalloc
from functools import partial

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fastnmm as nm
from tests.gpu.conftest import size

TINY = {"TASK_ROWS": 7, "SEARCHED": 40, "DRAWN_AT_ONCE": 100}

MU = np.linspace(-2, 3, size(11, 1001))
ESTIMATORS = {
    "james_stein": nm.james_stein,
    "toward the mean": partial(nm.james_stein, target="mean"),
    "hard": partial(nm.hard_threshold, threshold=1),
    "sure_shrink": nm.sure_shrink,
    "a user's": lambda z, sigma, axis: z - 0.5 * z.mean(axis=axis, keepdims=True) * sigma,
}
MODELS = {
    "plain": {"mu": MU, "sigma": 1.5},
    "correlated": {"mu": MU, "cov": 0.5 + np.eye(MU.size)},
    "joint blocks": {
        "mu": lambda rng, sigma, replicates: rng.normal(0, sigma, (replicates, MU.size)),
        "sigma": lambda rng, replicates: rng.uniform(1, 2, (replicates, 1)),
        "noise": lambda rng, shape, replicates: rng.laplace(size=(replicates, *shape)),
    },
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_runs_that_adjoin_are_one_long_run_with_the_cpus_losses(cp, model):
    run = partial(nm.simulate_risk, ESTIMATORS, rng=0, **model)
    first, middle, last = 3, size(6, 7001), size(13, 20_000)
    whole = run(start=first, replicates=last - first, device="cuda").losses
    for name, expected in run(start=first, replicates=last - first).losses.items():
        assert_allclose(whole[name], expected, rtol=1e-12, err_msg=name)
    parts = [run(start=a, replicates=b - a, device="cuda").losses for a, b in itertools.pairwise([first, middle, last])]
    assert_equal({name: np.concatenate([part[name] for part in parts]) for name in whole}, whole)


@pytest.mark.parametrize(
    "options",
    [
        {"estimator": lambda z: z},
        {"estimator": numba.njit(lambda z, axis: z / 2)},
        {"estimator": lambda z, axis, rng: z * rng.random()},
        {"estimator": nm.james_stein, "loss": lambda estimate, mu: estimate[0]},
    ],
)
def test_what_stays_on_the_cpu_is_named(cp, options):
    run = partial(nm.simulate_risk, mu=MU, sigma=1, replicates=5, rng=0, **options)
    with pytest.warns(UserWarning, match="estimator '(<lambda>|james_stein)' will run on the CPU") as caught:
        assert_equal(run(device="cuda").losses, run().losses)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("estimator", "replicates", "launches"),
    [
        (nm.james_stein, 10**6, 4),
        (ESTIMATORS["toward the mean"], 10**6, 6),
        (ESTIMATORS["hard"], 10**6, 2),
        (nm.sure_shrink, 10**5, 14),  # a draw and a search for each 128 MB
    ],
)
def test_only_the_means_go_over_and_only_the_losses_come_back(traffic, estimator, replicates, launches):
    mu = np.zeros(1000)
    study = partial(nm.simulate_risk, estimator, mu, 1, device="cuda")
    traffic(partial(study, replicates=1))  # sends the table
    seen = traffic(partial(study, replicates=replicates))
    assert (seen.launches, seen.reads, seen.bytes_read, seen.bytes_sent) == (launches, 1, 8 * replicates, mu.nbytes)
    assert seen.library_calls <= 8


LAGS = np.arange(10**5)
I, J = np.indices((300, 300))  # noqa: E741
FIELDS = {
    "smooth series": np.exp(-((LAGS / 50_000) ** 2)),
    "short range": 0.9**LAGS,
    "smooth field": np.exp(-(I**2 + J**2) / 200**2),
    "product of embeddings": np.exp(-(I + J) / 300),
    "wide kernels": np.exp(-np.hypot(I, J) / 300),
}


@pytest.mark.parametrize("autocov", FIELDS.values(), ids=FIELDS)
def test_correlated_maxima_keep_to_the_memory_limit_and_send_the_root_once(traffic, autocov):
    """The stand-in's arrays are NumPy's, which `tracemalloc` sees. Each size is more than one batch."""

    def maxima(size):
        return traffic(partial(nm.correlated_max, autocov=autocov, size=size, device="cuda"))

    maxima(1)
    sent = maxima(1).bytes_sent
    tracemalloc.start()
    seen = maxima(400 if autocov is FIELDS["smooth series"] else 100)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 256e6
    assert seen.bytes_sent == sent
    assert seen.reads == seen.launches <= 6
