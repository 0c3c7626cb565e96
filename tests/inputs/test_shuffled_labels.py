"""Every public function, with each labelled argument in an order of its own, gives what plain arrays give."""

import functools
import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm import plot

N = 24
GENES = pd.Index([f"gene {number}" for number in range(N)], name="gene")
RNG = np.random.default_rng(0)
Z = 3 * RNG.standard_normal(N)
SIGMA, THRESHOLD, FACTOR = RNG.uniform(0.3, 1, (3, N))
MATRIX = RNG.standard_normal((N, N)) / N
COV = np.diag(SIGMA**2) + 20 * MATRIX @ MATRIX.T


def shrink_unevenly(z):
    return MATRIX @ z


def posterior_figures(posterior):
    return posterior.mean(), posterior.std(), posterior.ppf(0.3), *posterior.interval(), posterior.lfsr()


def drawn(axes):
    return np.concatenate([np.ravel(line.get_ydata()) for line in axes.lines])


# Each call takes `data` and `other`, which label the data and any other argument.
SAME_SHAPE = {
    "soft_threshold": lambda data, other: nm.soft_threshold(data(Z), other(THRESHOLD)),
    "hard_threshold": lambda data, other: nm.hard_threshold(data(Z), other(4 * THRESHOLD)),
    "sure_shrink": lambda data, other: nm.sure_shrink(data(Z), other(SIGMA)),
    "james_stein": lambda data, other: nm.james_stein(data(Z), 1, target=other(FACTOR)),
    "posterior_mean": lambda data, other: nm.posterior_mean(data(Z), other(SIGMA)),
    "empirical_bayes": lambda data, other: posterior_figures(nm.empirical_bayes(data(Z), other(SIGMA))),
    "universal_threshold": lambda data, other: nm.universal_threshold(N, data(SIGMA)),
    "minimax_threshold": lambda data, other: nm.minimax_threshold(N, data(SIGMA)),
    "denoise": lambda data, other: nm.denoise(data(Z), other(SIGMA)),
    "fit_denoiser": lambda data, other: nm.fit_denoiser(data(Z), other(SIGMA))(data(Z)),
    "basis_regression": lambda data, other: nm.basis_regression(data(Z), other(Z**2 + SIGMA)).interval(data(Z)),
}
FIGURES = {
    "soft_sure": lambda data, other: nm.soft_sure(data(Z), other(THRESHOLD), other(SIGMA)),
    "sure_threshold": lambda data, other: nm.sure_threshold(data(Z), other(3 * SIGMA)),
    "sure_curve": lambda data, other: nm.sure_curve(data(Z), other(SIGMA), pd.Series([2.0, 1])),
    "estimate_sigma": lambda data, other: nm.estimate_sigma(data(Z)),
    "fdr_threshold": lambda data, other: nm.fdr_threshold(data(Z), other(np.ones(N))),
    "soft_risk": lambda data, other: nm.soft_risk(data(Z), other(THRESHOLD), other(SIGMA)),
    "hard_risk": lambda data, other: nm.hard_risk(data(Z), other(THRESHOLD), other(SIGMA)),
    "james_stein_sure": lambda data, other: nm.james_stein_sure(data(Z), 1, target=other(FACTOR)),
    "james_stein_risk": lambda data, other: nm.james_stein_risk(data(Z), 1, target=other(FACTOR)),
    "linear_sure": lambda data, other: nm.linear_sure(data(Z), other(FACTOR), other(SIGMA)),
    "linear_risk": lambda data, other: nm.linear_risk(data(Z), other(FACTOR), other(SIGMA)),
    "oracle_factor": lambda data, other: nm.oracle_factor(data(Z), other(SIGMA)),
    "experiment_means": lambda data, other: nm.experiment_means(data(Z)),
    "smoother_sigma": lambda data, other: nm.smoother_sigma(data(Z), other(MATRIX)),
    "sure": lambda data, other: nm.sure(shrink_unevenly, data(Z), other(SIGMA)),
    "sure, cov": lambda data, other: nm.sure(shrink_unevenly, data(Z), cov=other(COV), jacobian=other(MATRIX)),
    "sure, diagonal": lambda data, other: nm.sure(np.sin, data(Z), other(SIGMA), jacobian=lambda z: other(np.cos(z))),
    "simulate_risk": lambda data, other: nm.simulate_risk(shrink_unevenly, data(Z), other(SIGMA), replicates=9, rng=0),
    "simulate_risk, cov": lambda data, other: nm.simulate_risk(np.sin, data(Z), cov=other(COV), replicates=9, rng=0),
    "simulate_risk, random means": lambda data, other: nm.simulate_risk(
        np.sin, lambda rng: data(Z + rng.random(N)), other(SIGMA), replicates=9, rng=0
    ),
    "simulate_risk, partial": lambda data, other: nm.simulate_risk(
        functools.partial(nm.james_stein, target=other(Z + FACTOR)), data(Z), 1, replicates=9, rng=0
    ),
    "plot.sure_curve": lambda data, other: drawn(plot.sure_curve(data(Z), other(SIGMA))),
    "plot.denoised": lambda data, other: drawn(plot.denoised(data(Z), other(Z / 2))),
}
# These take at most one array, so there is nothing to match it with.
UNMATCHED = {"normal", "gaussian_max", "correlated_max", "max_bound", "max_distribution"}


def as_pandas(values, orders):
    if values.ndim == 1:
        return pd.Series(values, GENES).iloc[orders[0]]
    return pd.DataFrame(values, GENES, GENES.rename("other gene")).iloc[orders[0], orders[1]]


def as_xarray(values, orders):
    return xr.DataArray(as_pandas(values, orders))


def both_ways(call, label, rng):
    """The results on plain arrays, and on labelled ones with all but the data shuffled."""
    plain = call(np.asarray, np.asarray)
    labelled = call(
        lambda values: label(values, [slice(None)]),
        lambda values: label(values, [rng.permutation(N), rng.permutation(N)]),
    )
    return zip(*(result if isinstance(result, tuple) else [result] for result in (plain, labelled)), strict=True)


both_libraries = pytest.mark.parametrize("label", [as_pandas, as_xarray])


@both_libraries
@pytest.mark.parametrize("call", SAME_SHAPE.values(), ids=SAME_SHAPE)
def test_results_for_each_element_have_the_labels_of_the_data(rng, label, call):
    for plain, labelled in both_ways(call, label, rng):
        assert_array_equal(labelled, plain)
        assert (labelled.index if label is as_pandas else labelled.indexes["gene"]).equals(GENES)


@both_libraries
@pytest.mark.parametrize("call", FIGURES.values(), ids=FIGURES)
def test_figures_do_not_depend_on_the_order_of_labels(rng, label, call):
    for plain, labelled in both_ways(call, label, rng):
        assert_allclose(labelled, plain, rtol=1e-12)


def test_every_public_function_is_tried():
    functions = {name for name in nm.__all__ if inspect.isfunction(getattr(nm, name))}
    assert functions - UNMATCHED <= {*SAME_SHAPE, *FIGURES}


def test_a_limit_for_each_vector_is_matched():
    frame = pd.DataFrame({"a": Z, "b": Z})
    found = nm.sure_threshold(frame, 10, axis=0, max_threshold=pd.Series({"b": 0.0, "a": 99}))
    assert found.threshold["b"] == 0 < found.threshold["a"]


def test_the_columns_of_a_covariance_are_matched_with_its_rows(rng):
    plain = nm.correlated_max(COV, size=5, rng=0)
    assert_array_equal(nm.correlated_max(as_pandas(COV, [slice(None), rng.permutation(N)]), size=5, rng=0), plain)
    assert_array_equal(nm.correlated_max(pd.DataFrame(COV, columns=GENES), size=5, rng=0), plain)


def test_an_autocovariance_is_matched_with_its_lags(rng):
    autocov = pd.Series(0.5 ** np.arange(N))
    shuffled = nm.correlated_max(autocov=autocov.iloc[rng.permutation(N)], size=5, rng=0)
    assert_array_equal(shuffled, nm.correlated_max(autocov=autocov.to_numpy(), size=5, rng=0))


@pytest.fixture
def traces(rng):
    """Three probes, each with its own level of noise."""
    values = np.sin(np.arange(300) / 20) + [[0.1], [0.5], [2]] * rng.standard_normal((3, 300))
    return xr.DataArray(values, {"probe": list("abc"), "time": np.arange(300)})


@pytest.mark.parametrize("options", [{"axes": "time"}, {"channel_axis": "probe"}])
def test_a_fitted_denoiser_goes_by_name_and_label(traces, options):
    denoiser = pickle.loads(pickle.dumps(nm.fit_denoiser(traces, **options)))
    expected = denoiser(traces)

    def rearranged(array):
        return array.sel(probe=list("cab")).T.assign_coords(time=array.time + 1000)

    xr.testing.assert_identical(denoiser(rearranged(traces)), rearranged(expected))
    assert_array_equal(denoiser(rearranged(traces).chunk(time=100)), rearranged(expected))
    assert_array_equal(denoiser(rearranged(traces).to_pandas()), rearranged(expected))
    for out in np.empty((3, 300))[::-1].T, xr.zeros_like(traces.T):
        denoiser(traces.T, out=out)
        assert_array_equal(out, expected.T)

    with pytest.raises(ValueError, match="fitted along 'time'"):
        denoiser(traces.rename(time="depth"))
    with pytest.raises(ValueError, match="lacks 'c'"):
        denoiser(traces.assign_coords(probe=list("abd")))


def test_new_dimensions_are_a_batch_to_a_fitted_denoiser(traces):
    denoiser = nm.fit_denoiser(traces[1])
    expected = denoiser(traces.to_numpy()).T
    assert_array_equal(denoiser(traces.T), expected)

    frame = traces.T.to_pandas().rename_axis(index=None, columns=None)
    assert_array_equal(nm.fit_denoiser(frame["b"])(frame), expected)


def test_a_noise_sample_is_matched_by_name_and_channel(traces, rng):
    noise = xr.DataArray([[0.1], [0.5], [2]] * rng.standard_normal((3, 500)), {"probe": list("abc")}, traces.dims)
    expected = nm.denoise(traces.to_numpy(), channel_axis=0, noise_sample=noise.to_numpy())
    shuffled = noise.sel(probe=list("bca")).T
    assert_array_equal(nm.denoise(traces, channel_axis="probe", noise_sample=shuffled), expected)
    in_frames = nm.denoise(traces.T.to_pandas(), channel_axis="columns", noise_sample=shuffled.to_pandas())
    assert_allclose(in_frames.T, expected, atol=1e-12)
