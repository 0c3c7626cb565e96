"""Draws and maxima have the CPU's bits on a GPU, and simulations its answers."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm import _cli
from fastnmm._kernels.formulas.stream import BLOCK, END
from tests.gpu.conftest import only_real, size

N = size(200, 10_000_000)


@pytest.mark.parametrize("start", [0, 5, BLOCK - 75, END - N])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_draws(cp, start, dtype):
    options = {"sigma": 1.5, "rng": 3, "start": start, "dtype": dtype}
    draws = nm.normal((2, N // 2), device="cuda", **options)
    assert draws.dtype == dtype
    assert_array_equal(draws.get(), nm.normal((2, N // 2), **options))


def test_draws_far_out_in_the_tails(cp):
    """They take the slow quantile, as every large maximum does."""
    near_block_starts = np.array([nm.normal(64, rng=0, start=block * BLOCK) for block in range(1000)])
    far = np.argwhere(np.abs(near_block_starts) > 3.7)
    assert len(far) > 5
    for block, at in far:
        assert float(nm.normal(1, rng=0, start=block * BLOCK + at, device="cuda")[0]) == near_block_starts[block, at]


def test_out_names_the_device(cp):
    room = cp.zeros((N // 10, 20))
    out = room[:, ::2]
    assert nm.normal(out=out, rng=0) is out
    assert_array_equal(room.get()[:, ::2], nm.normal(out.shape, rng=0))
    assert nm.normal(0, device="cuda").shape == (0,)
    with pytest.raises(ValueError, match="out lies on the CPU"):
        nm.normal(out=np.zeros(3), device="cuda")
    with pytest.raises(ValueError, match="chunks"):
        nm.normal(10, chunks=5, device="cuda")


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize(("n", "runs"), [(1, 20), (7, 30), (size(9000, 10**9), 2)])
def test_maxima(cp, n, runs, absolute):
    options = {"size": runs, "absolute": absolute, "rng": 1}
    assert_array_equal(nm.gaussian_max(n, 2, device="cuda", **options), nm.gaussian_max(n, 2, **options))


@only_real
def test_a_run_of_many_launches(cp):
    assert nm.gaussian_max(3e11, rng=0, device="cuda") == nm.gaussian_max(3e11, rng=0)


def test_the_command(cp, capsys):
    printed = []
    for device in "cuda", "cpu":
        assert not _cli.main(["maxima", "100", "--seed", "1", "--device", device])
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]


def with_axis(z, sigma, axis):
    return z - 0.5 * z.mean(axis=axis, keepdims=True) * sigma


ESTIMATORS = {
    "james_stein": nm.james_stein,
    "toward the mean": functools.partial(nm.james_stein, target="mean", positive=False),
    "soft": functools.partial(nm.soft_threshold, threshold=1),
    "hard": functools.partial(nm.hard_threshold, threshold=1),
    "sure_shrink": nm.sure_shrink,
    "a user's, on rows": with_axis,
    "a user's, on one vector": lambda z: 0.9 * z,
}
MU = np.linspace(-2, 3, size(11, 1001))
MODELS = {
    "one sigma": {"mu": MU, "sigma": 1.5},
    "a sigma each": {"mu": MU, "sigma": np.full(MU.size, 1.5)},
    "random means": {"mu": lambda rng: rng.normal(size=MU.size), "sigma": 1},
    "correlated": {"mu": MU, "cov": 0.5 + np.eye(MU.size)},
}


@pytest.mark.filterwarnings("ignore:.*on one vector")  # which cannot run on a GPU, and so is named in a warning
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_simulations(cp, model):
    options = {"replicates": size(9, 20_000), "rng": 0, **model}
    ours, theirs = nm.simulate_risk(ESTIMATORS, device="cuda", **options), nm.simulate_risk(ESTIMATORS, **options)
    for name in ESTIMATORS:
        assert_allclose(ours.losses[name], theirs.losses[name], rtol=1e-12, err_msg=name)


def test_replicates_that_cross_blocks_of_the_stream(cp):
    options = {"mu": np.linspace(0, 1, BLOCK // 2 + 3), "sigma": 1, "replicates": 2, "rng": 0}
    ours = nm.simulate_risk(ESTIMATORS["soft"], device="cuda", **options)
    assert_allclose(ours.losses, nm.simulate_risk(ESTIMATORS["soft"], **options).losses, rtol=1e-12)


def test_a_users_estimator_gets_rows_on_the_gpu(cp):
    def spoil(z, axis):
        assert isinstance(z, cp.ndarray)
        z[2, 1] = np.nan
        return z

    with pytest.raises(ValueError, match="NaN or an infinity at index 1 of replicate 2"):
        nm.simulate_risk(spoil, np.zeros(3), 1, replicates=4, device="cuda")


LAGS = np.arange(size(12, 1000))
COVARIANCES = {
    "matrix": {"cov": 0.5 ** np.abs(LAGS - LAGS[:, None])},
    "factor": {"factor": np.cos(LAGS[:, None] * np.arange(3))},
    "series": {"autocov": 0.5**LAGS},
    "long range": {"autocov": np.exp(-((LAGS / LAGS.size) ** 2))},
    "field": {"autocov": np.exp(-np.hypot(LAGS[:5, None], LAGS[:4]) / 5)},
}


@pytest.mark.parametrize("covariance", COVARIANCES.values(), ids=COVARIANCES)
def test_correlated_maxima(cp, covariance):
    options = {"size": size(3, 5000), "absolute": True, "rng": 0, **covariance}
    assert_allclose(nm.correlated_max(device="cuda", **options), nm.correlated_max(**options), rtol=1e-11)
