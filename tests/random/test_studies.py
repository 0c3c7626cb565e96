"""Whole studies: functions that draw blocks, joint draws, randomised estimators, and runs that adjoin."""

import collections
import itertools
import threading
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import stats

import fastnmm as nm
from fastnmm._kernels.formulas.stream import END

N = 11
MU = np.linspace(-1, 2, N)
SMOOTHER = np.exp(-np.abs(MU - MU[:, None])) / 4


def one_mu(rng):
    return rng.normal(size=N)


def block_mu(rng, replicates):
    return rng.normal(size=(replicates, N))


def block_noise(rng, shape, replicates):
    return rng.laplace(size=(replicates, *shape))


def jittered(z, rng):
    return z + rng.normal(size=z.shape)


ESTIMATORS = {
    "ours": nm.sure_shrink,
    "a product of rows": lambda z, axis: z @ SMOOTHER,
    "one vector": lambda z, sigma: z / (1 + sigma),
    "compiled": numba.njit(lambda z: z / 2),
    "randomised": jittered,
}
MODELS = {
    "plain": {"mu": MU, "sigma": 1},
    "cov": {"mu": MU, "cov": 0.5 + np.eye(N)},
    "one at a time": {"mu": one_mu, "sigma": lambda rng, mu: 1 + np.abs(mu)},
    "blocks": {"mu": block_mu, "sigma": lambda rng, replicates: 1 + rng.random(replicates), "noise": block_noise},
    "a block from single means": {"mu": one_mu, "sigma": lambda rng, mu, replicates: rng.random(mu.shape) + mu**2},
    "scenarios": {"mu": {"random": block_mu, "fixed": MU}, "cov": 0.5 + np.eye(N)},
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_runs_that_adjoin_are_one_long_run(model, monkeypatch):
    run = partial(nm.simulate_risk, ESTIMATORS, rng=3, **model)
    whole = run(replicates=333).losses
    parts = [run(start=a, replicates=b - a, workers=3).losses for a, b in itertools.pairwise([0, 1, 14, 101, 333])]
    assert_equal({key: np.concatenate([part[key] for part in parts]) for key in whole}, whole)
    assert len(set(list(whole.values())[-1])) == 333


def test_a_study_of_many_rounds_starts_anywhere(monkeypatch):
    monkeypatch.setattr("fastnmm._random.replicates.BLOCK_VALUES", 25 * N)
    monkeypatch.setattr("fastnmm._kernels.cpu.stream.DRAWN_AT_ONCE", 25 * N)
    run = partial(nm.simulate_risk, ESTIMATORS, rng=3, **MODELS["blocks"])
    whole = run(replicates=333, start=10**12).losses
    monkeypatch.setattr("fastnmm._random.replicates.KEPT", 50 * N)
    assert_equal(run(replicates=326, start=10**12 + 7).losses, {key: whole[key][7:] for key in whole})


@pytest.mark.parametrize("start", [12_345, END // N - 20])
def test_start_is_a_position_in_the_stream(start):
    z = MU + nm.normal((20, N), rng=0, start=start * N)
    estimators = {"ours": nm.james_stein, "raw": np.positive}
    losses = nm.simulate_risk(estimators, MU, 1, replicates=20, start=start, rng=0).losses
    assert_allclose(losses["ours"], np.sum((nm.james_stein(z, 1, axis=1) - MU) ** 2, axis=1))
    assert_allclose(losses["raw"], np.sum((z - MU) ** 2, axis=1))


def drawn(**options):
    """Return the data, means and sigmas of a study."""
    seen = []
    nm.simulate_risk(
        lambda z, sigma: (z, sigma), loss=lambda result, mu: seen.append((*result, mu)) or 0, rng=0, **options
    )
    z, sigma, mu = map(np.array, zip(*seen, strict=True))
    return SimpleNamespace(z=z, mu=mu, sigma=sigma)


@pytest.mark.parametrize(
    ("mu", "sigma"),
    [
        (one_mu, lambda rng, mu: 1 + np.abs(mu)),
        (block_mu, lambda rng, mu: 1 + np.abs(mu)),
        (one_mu, lambda rng, replicates, mu: 1 + np.abs(mu).reshape(replicates, N)),
        (block_mu, lambda rng, *, mu, replicates: 1 + np.abs(mu, out=mu)),
        (MU, lambda rng, mu, replicates: 1 + np.abs(mu)),
        (lambda rng, sigma: sigma - 1, lambda rng: 1 + rng.random(N)),
        (lambda rng, sigma: np.full(N, sigma - 1), lambda rng, replicates: 1 + rng.random(replicates)),
        (lambda rng, sigma, replicates: np.outer(sigma - 1, np.ones(N)), lambda rng: 1 + rng.random()),
        (lambda rng, sigma, replicates: sigma - np.ones(N), lambda rng, replicates: 1 + rng.random((replicates, 1))),
        (lambda rng, sigma, replicates: sigma - 1, np.linspace(1, 2, N)),
        (lambda rng, sigma, replicates: np.full((replicates, N), sigma - 1), 3),
    ],
)
def test_means_and_sigmas_are_drawn_together(mu, sigma):
    study = drawn(mu=mu, sigma=sigma, replicates=50, start=3)
    sigmas = np.broadcast_to(study.sigma.reshape(50, -1), (50, N))
    assert_allclose(sigmas, 1 + np.abs(study.mu))
    assert_array_equal(study.z, study.mu + sigmas * nm.normal((50, N), rng=0, start=3 * N))


def test_means_are_given_the_standard_deviations_of_cov():
    assert_allclose(drawn(mu=lambda rng, sigma: sigma, cov=np.diag([1, 4]), replicates=2).mu, [[1, 2]] * 2)


def test_a_parameter_with_a_default_keeps_it():
    expected = nm.simulate_risk(np.positive, lambda rng: rng.normal(0, 3, 5), 1, rng=0).losses
    means = lambda rng, sigma=3, replicates=5: rng.normal(0, sigma, replicates)  # noqa: E731
    assert_array_equal(nm.simulate_risk(lambda z, rng=1: z * rng, means, 1, rng=0).losses, expected)


def test_the_generators_of_single_replicates_are_those_of_the_first_release():
    key = np.random.default_rng(0).bit_generator.random_raw(3).view(np.uint32)

    def generators(branch):
        return [np.random.default_rng(np.random.SeedSequence(key, spawn_key=(branch, r))) for r in range(30)]

    study = drawn(mu=one_mu, sigma=lambda rng: rng.random(), noise=lambda rng, n: rng.laplace(size=n), replicates=30)
    assert_array_equal(study.mu, [one_mu(rng) for rng in generators(0)])
    assert_array_equal(study.sigma, [rng.random() for rng in generators(2)])
    assert_array_equal(study.z, study.mu + study.sigma[:, None] * [rng.laplace(size=N) for rng in generators(1)])


@pytest.mark.parametrize(
    "noise",
    [
        block_noise,
        lambda rng, replicates, shape: block_noise(rng, shape, replicates),
        lambda rng, replicates: block_noise(rng, (N,), replicates),
    ],
)
def test_blocks_give_the_bayes_risk(noise):
    result = nm.simulate_risk(lambda z, axis: z / 3, block_mu, 1, noise=noise, replicates=100_000, rng=0)
    assert abs(result.risk - N * 2 / 3) < 4 * result.stderr < 0.05
    assert np.unique(result.losses).size == 100_000


def test_labelled_blocks_are_aligned():
    def frame(values, replicates, order):
        return pd.DataFrame(np.tile(values, (replicates, 1)), columns=list("abc"))[list(order)]

    mu, sigma = (lambda rng, replicates: frame([1, 2, 3], replicates, "abc")), pd.Series([6, 5, 4], list("cba"))
    for given in sigma, lambda rng, replicates: frame([4, 5, 6], replicates, "cab"):
        study = drawn(mu=mu, sigma=given, replicates=3)
        assert_equal([study.mu, study.sigma], [[[1, 2, 3]] * 3, [[4, 5, 6]] * 3])


def test_a_randomised_estimator_has_a_generator_for_each_replicate():
    estimators = {
        "one vector": lambda z, rng: rng.normal(size=1),
        "axis": lambda z, axis, rng=None: rng.normal(size=z.shape),
        "compiled": numba.njit(lambda z, rng: rng.normal(0.0, 1.0, 1)),
    }
    run = partial(nm.simulate_risk, estimators, sigma=1, replicates=500, rng=0)
    losses = run([0.0]).losses
    assert stats.kstest(losses["axis"], stats.chi2(1).cdf).pvalue > 0.01
    assert_allclose([losses["one vector"], losses["compiled"]], [losses["axis"]] * 2)
    assert_equal(run([0.0], loss=lambda estimate, mu: estimate[0] * estimate[0]).losses, losses)
    assert run(lambda rng: rng.normal(size=1)).risk["axis"] > 1.5  # it is not the generator of the means


def test_workers_is_obeyed_for_a_python_estimator():
    both = threading.Barrier(2, timeout=60)
    nm.simulate_risk(lambda z: z + 0 * both.wait(), MU, 1, replicates=400, workers=2)


def test_an_error_stops_the_tasks_after_it():
    calls, failed = itertools.count(), threading.Event()
    first = nm.normal(rng=0)

    def estimator(z):
        if z[0] == first:
            failed.set()
            raise KeyError("mine")
        failed.wait()
        threading.Event().wait(0.02)
        return z + next(calls)

    with pytest.raises(KeyError, match="mine"):
        nm.simulate_risk(estimator, [0.0], 1, replicates=10**4, workers=2, rng=0)
    assert next(calls) < 100


@pytest.mark.parametrize("wrap", [tuple, list, lambda arrays: dict(enumerate(arrays)), collections.deque])
def test_no_loss_sees_what_another_did_to_the_result(wrap):
    def vandal(result, mu):
        result[0][0:] *= 2
        return result[0][0]

    result = nm.simulate_risk(lambda z: wrap([z, z + 1]), MU, 1, loss={1: vandal, 2: vandal}, replicates=5, rng=0)
    assert_array_equal(result.losses[1], result.losses[2])


@pytest.mark.parametrize(
    "options",
    [
        {"mu": np.zeros(3), "sigma": 1, "replicates": 10**7},
        {"mu": {k: np.full(700, k) for k in range(30)}, "cov": 0.5 + np.eye(700), "replicates": 10},
    ],
    ids=["replicates", "scenarios"],
)
def test_memory_beyond_the_losses_is_within_the_limit(options):
    nm.simulate_risk(nm.james_stein, **options | {"replicates": 2})
    tracemalloc.start()
    nm.simulate_risk(nm.james_stein, **options)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - 8 * options["replicates"] < 64e6


def test_the_summary_of_many_losses_has_numpys_bits():
    risk, stderr, losses = nm.simulate_risk(nm.james_stein, MU, 1, replicates=300_007, rng=0)
    assert (risk, stderr) == (losses.mean(), losses.std(ddof=1) / np.sqrt(losses.size))


def late_hole(rng, replicates):
    return np.where(np.arange(replicates)[:, None] == 30, np.nan, np.ones(N))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": -1}, "start must be a whole number of at least 0"),
        ({"start": 0.5}, "start must be a whole number"),
        ({"start": END // N - 999}, r"start \+ replicates is \d+, but the stream ends"),
        ({"mu": lambda rng, replicates: MU}, r"mu returned shape \(11,\) for 2 replicates"),
        ({"mu": lambda rng, replicates: rng.normal(size=replicates)}, r"mu returned shape \(2,\)"),
        ({"mu": lambda rng, replicates: np.ones((N, replicates))}, r"mu returned shape \(11, 2\)"),
        ({"mu": lambda rng, replicates: np.ones((2, N))}, r"mu returned shape \(2, 11\) for the 8 replicates from 0"),
        ({"mu": lambda rng, replicates: None}, "mu returned shape"),
        ({"mu": late_hole}, "mu returned a NaN or an infinity at index 0 of replicate 70"),
        ({"sigma": lambda rng, replicates: 1.0}, r"sigma returned shape \(\)"),
        ({"sigma": lambda rng, replicates: np.ones((replicates, 3))}, "sigma has shape"),
        ({"sigma": late_hole}, "the sigma of replicate 70 must be finite"),
        ({"noise": lambda rng, shape, replicates: np.ones(shape)}, r"noise returned shape \(11,\) for the 8"),
        ({"mu": lambda rng, sigma: MU, "sigma": lambda rng, mu: 1}, "mu takes sigma and sigma takes mu"),
        ({"estimator": lambda z, axis: z * np.nan, "start": 45}, "NaN or an infinity at index 0 of replicate 45"),
    ],
)
def test_faults_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nm.simulate_risk(**{"estimator": nm.james_stein, "mu": MU, "sigma": 1, "rng": 0, **options})
