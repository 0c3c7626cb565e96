"""Estimated standard errors, and priors that follow covariates."""

import pickle
import tracemalloc
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm import plot
from fastnmm._kernels import compiler
from fastnmm._means.bayes import model
from tests.means.bayes import naive
from tests.means.bayes.problems import (
    CURVES,
    compare_groups,
    coverage,
    signs,
    small_and_large_groups,
    statistics,
    with_zeros,
)

PRIOR = nm.Prior([0.7, 0.2, 0.1], [0, 0, 4], [0, 2, 0.5])


def replicated(rng, shape):
    """Means of which nine in ten are 0, compared on three replicates a side."""
    mu = with_zeros(0.9, rng, rng.normal(0, 3, shape))
    return mu, *compare_groups(rng, mu, rng.lognormal(0, 0.4, shape))


def following(rng, shape):
    """Means of which half are 0, and the rest follow x. Returns the means, the data, sigma and x."""
    x = rng.standard_normal(shape)
    mu = with_zeros(0.5, rng, 3 + 2 * x + np.exp(0.5 * x) * rng.standard_normal(shape))
    sigma = rng.lognormal(0, 0.3, shape)
    return mu, rng.normal(mu, sigma), sigma, x


@pytest.mark.parametrize("varies", [False, True])
def test_the_posterior_with_df_matches_quadrature(rng, varies):
    df = rng.integers(2, 30, 150).astype(float) if varies else 4.0
    sigma = rng.lognormal(0, 0.6, 150) * np.sqrt(rng.chisquare(df, 150) / df)
    z = 4 * rng.standard_normal(150)
    ours = nm.empirical_bayes(z, sigma, df=df, prior=PRIOR)
    plain = naive.WithTNoise(z, *naive.moderated(sigma, df), PRIOR)
    assert_allclose([ours.mean(), ours.std()], [plain.mean(), plain.std()], atol=3e-3)
    assert_allclose(ours.cdf(1.0025), plain.cdf(1.0025), atol=1e-3)
    assert_allclose(ours.log_likelihood, plain.log_likelihood, atol=0.02)


@pytest.mark.parametrize("df", [4.0, np.tile([2.0, 20.0], 2500)], ids=["one", "each"])
def test_binning_hardly_changes_the_estimates_with_df(rng, df):
    mu = with_zeros(0.8, rng, rng.normal(0, 3, 5000))
    true_sigma = rng.lognormal(0, 0.4, mu.size)
    z, sigma = rng.normal(mu, true_sigma), true_sigma * np.sqrt(rng.chisquare(df, mu.size) / df)
    moderated, total_df = naive.moderated(sigma, df)
    exact = nm.posterior_mean(z, sigma, df=df, prior=naive.unbinned_prior(z, moderated, df=total_df))
    assert_allclose(nm.posterior_mean(z, sigma, df=df) / moderated, exact / moderated, atol=5e-3)


def test_three_replicates_against_three(rng):
    mu, z, sigma = replicated(rng, (3, 10_000))
    posterior = nm.empirical_bayes(z, sigma, df=4, axis=1)
    found, wrong = signs(posterior, mu)
    assert found > 450
    assert wrong < 0.04 * found
    assert coverage(posterior, mu) > 0.95
    assert np.sum((posterior.mean() - mu) ** 2) < np.sum((nm.posterior_mean(z, sigma, axis=1) - mu) ** 2)
    assert posterior.trend == [posterior.trend[0]] * 3
    assert not posterior.trend[0]


def test_a_null_that_shared_accidents_have_widened_yields_hardly_any_discovery(rng):
    z, sigma = compare_groups(rng, np.zeros(6000), rng.lognormal(0, 0.5, 6000))
    assert np.sum(nm.empirical_bayes(1.5 * z, sigma, df=4).lfsr() < 0.05) <= 3
    assert np.sum(nm.empirical_bayes(1.5 * z, sigma, df=4, prior="scale_mixture").lfsr() < 0.05) > 20


def test_ties_are_not_certainty(rng):
    _, z, sigma = replicated(rng, 2000)
    z[:3], sigma[:3] = [1, 1, 60], [0, 1e-17, 0]
    mean, sd, _, _, lfsr = statistics(nm.empirical_bayes(z, sigma, df=4))[:, :3]
    assert_allclose(mean[0], mean[1])
    assert 0 < mean[0] < 0.5
    assert lfsr[0] > 0.3
    assert sd.min() > 0.1
    assert_allclose(mean[2], 60, atol=1)


def test_one_sigma_with_df_gives_students_interval():
    posterior = nm.empirical_bayes([1.0, 2.0], 2, df=5, prior=nm.Prior(1, 0, 1e6))
    assert_allclose(posterior.ppf(0.975), np.add([1, 2], 2 * 2.570582), rtol=1e-3)


def test_special_degrees_of_freedom(rng):
    _, z, sigma = replicated(rng, 300)
    assert_array_equal(nm.posterior_mean(z, sigma, df=np.inf), nm.posterior_mean(z, sigma))
    z[:4], sigma[:4] = 2, [0, 1, 0.01, 50]
    mean = nm.posterior_mean(z, sigma, df=np.r_[np.inf, np.nan, 0, 0, np.full(296, 4)])
    assert_array_equal(mean[:3], [2, np.nan, mean[3]])


def test_small_groups_do_not_top_a_list_of_large_ones(rng):
    mu, z, sigma, df = small_and_large_groups(rng, 3000)
    posterior = nm.empirical_bayes(z, sigma, df=df)
    assert np.sum(df[np.argsort(posterior.mean())[-20:]] == 2) <= 1
    assert coverage(posterior, mu) > 0.93


def test_each_variance_counts_by_its_precision(rng):
    mu = with_zeros(0.8, rng, rng.normal(0, 3, 2000))
    true_sigma = rng.lognormal(0, 0.4, 2000)
    z, sigma = rng.normal(mu, true_sigma), true_sigma * np.sqrt(rng.chisquare(10, 2000) / 10)
    expected = nm.empirical_bayes(z, sigma, df=10).lfsr()
    for odd in 0.01, 1e-6, 1e-300:
        lfsr = nm.empirical_bayes(z, sigma, df=np.r_[odd, np.full(1999, 10)]).lfsr()
        assert_allclose(lfsr[1:][expected[1:] < 0.5], expected[1:][expected[1:] < 0.5], atol=0.01)
    assert np.isfinite(statistics(nm.empirical_bayes(z, sigma, df=1e-3))).all()


def test_tables_hardly_change_the_statistics_with_df(rng):
    sigma = rng.lognormal(0, 0.2, 100_000)
    posterior = nm.empirical_bayes(rng.normal(3 * np.log(sigma), sigma), sigma, df=50)
    direct = nm.Posterior(posterior._model.rearranged(lambda values: values[:2000]))
    for statistic in nm.Posterior.mean, nm.Posterior.lfsr:
        assert (statistic(posterior)[:2000] != statistic(direct)).any(), "no table was used"
        assert_allclose(statistic(posterior)[:2000], statistic(direct), atol=1e-4)


def test_a_trend_is_found_and_the_posterior_is_that_of_the_moved_prior(rng):
    mu, z, sigma, x = following(rng, 4000)
    posterior = nm.empirical_bayes(z, sigma, covariates={"dose": x})
    trend, prior = posterior.trend, posterior.prior
    assert trend.centre == {"dose": pytest.approx(2, abs=0.12)}
    assert trend.log_spread == {"dose": pytest.approx(0.5, abs=0.1)}
    assert str(trend).splitlines()[1].split()[0] == "dose"
    assert pickle.loads(pickle.dumps(posterior)).trend == trend

    deviation = (x - trend.typical["dose"])[:, None]
    stretch = np.exp(trend.log_spread["dose"] * deviation)
    line = posterior._model.fits[0].trend
    means = (line.centre + trend.centre["dose"] * deviation + stretch * (prior.means - line.centre)) * (prior.sds > 0)
    errors = line.unit * np.sqrt(np.interp(x, line.tables[0][0], line.tables[0][3]))
    assert 0.03 < errors.min() < errors.max() < 0.6
    sds = np.hypot(stretch * prior.sds, errors[:, None]) * (prior.sds > 0)
    plain = naive.Posterior(z, sigma, SimpleNamespace(weights=prior.weights, means=means, sds=sds))
    assert_allclose(posterior.mean(), plain.mean(), atol=1e-9)
    assert_allclose(posterior.log_likelihood, plain.log_likelihood)

    assert_allclose(prior.weights[prior.sds == 0], 0.5, atol=0.04)
    assert np.sum((posterior.mean() - mu) ** 2) < 0.8 * np.sum((nm.posterior_mean(z, sigma) - mu) ** 2)
    assert coverage(posterior, mu) > 0.94
    found, wrong = signs(posterior, mu)
    assert wrong < 0.03 * found


@pytest.mark.parametrize(("of_centre", "of_spread"), [(2, 0), (0, 1)])
def test_log_sigma_is_followed_only_if_it_is_passed(rng, of_centre, of_spread):
    sigma = rng.lognormal(0, 0.7, 3000)
    mu = rng.normal(of_centre * np.log(sigma), 1.5 * sigma**of_spread)
    z = rng.normal(mu, sigma)
    posterior = nm.empirical_bayes(z, sigma, covariates={"log sigma": np.log(sigma)})
    slopes = posterior.trend.centre["log sigma"], posterior.trend.log_spread["log sigma"]
    assert_allclose(slopes, (of_centre, of_spread), atol=0.15)
    assert 0.93 < coverage(posterior, mu) < 0.97
    assert not nm.empirical_bayes(z, sigma).trend


@pytest.mark.parametrize("means", [lambda rng: 3.0 * (rng.random(2000) < 0.3), lambda rng: rng.standard_cauchy(2000)])
def test_no_trend_is_found_where_there_is_none(rng, means):
    sigma = rng.lognormal(0, 0.7, (10, 2000))
    z = rng.normal([means(rng) for _ in sigma], sigma)
    assert not any(nm.empirical_bayes(z, sigma, covariates=np.log(sigma), axis=1).trend)
    useless = nm.empirical_bayes(z[0], sigma[0], covariates=np.c_[rng.random(2000), np.ones(2000)])
    assert repr(useless.trend) == "Trend: none"
    assert_array_equal(useless.mean(), nm.posterior_mean(z[0], sigma[0]))


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_a_skewed_or_wild_covariate_costs_no_coverage(rng, curve):
    x, centre = curve(rng, 3000)
    mu = rng.normal(centre, 0.3)
    posterior = nm.empirical_bayes(rng.normal(mu), 1, covariates=x)
    assert coverage(posterior, mu) > 0.94
    assert np.mean((posterior.mean() - mu) ** 2) < 0.15  # the oracle's is 0.083


def test_a_curve_is_described_by_its_knots(rng):
    x = rng.lognormal(0, 1.5, 3000)
    trend = nm.empirical_bayes(rng.normal(5 + np.log(x), 0.1), 0.1, covariates={"size": x}).trend
    knots = [float(name.removeprefix("size at ")) for name in trend.centre]
    assert_allclose(list(trend.centre.values()), np.log(knots) - np.log(x).mean(), atol=0.25)
    assert_allclose(sum(trend.typical.values()), 1)


def test_a_category_is_taken_as_it_comes(rng):
    codes = rng.integers(3, size=600)
    z = rng.normal(np.array([5.0, 11, 8])[codes])
    text = np.array(["0", "1", "2"])[codes]
    expected = nm.empirical_bayes(z, 1, covariates={"site": text})
    assert expected.trend.centre == pytest.approx({"site=0": -3, "site=1": 3, "site=2": 0}, abs=0.4)
    assert list(expected.trend.typical.values()) == pytest.approx(np.bincount(codes) / 600)
    for covariates in [
        {"site": text.tolist()},
        {"site": text.astype("S")},
        {"site": pd.Categorical(codes)},
        {"site": pa.chunked_array([pa.array(codes).dictionary_encode()])},
        pd.Series(codes, name="site", dtype="category")[::-1],
        pd.DataFrame({"site": text})[::-1],
        pl.DataFrame({"site": pl.Series(text, dtype=pl.Categorical)}),
        pa.table({"site": text}),
    ]:
        posterior = nm.empirical_bayes(pd.Series(z), 1, covariates=covariates)
        assert posterior.trend == expected.trend
        assert_array_equal(posterior.mean(), expected.mean())
    for alone in text, pd.Categorical(codes):
        assert_array_equal(nm.posterior_mean(z, 1, covariates=alone), expected.mean())

    gaps = codes == 1
    for gappy in (
        pd.Categorical(np.where(gaps, np.nan, codes)),
        np.where(gaps, None, text),
        np.ma.array(text, mask=gaps),
    ):
        trend = nm.empirical_bayes(z, 1, covariates={"site": gappy}).trend
        assert trend.centre == pytest.approx({"site=0": -3, "site=(missing)": 3, "site=2": 0}, abs=0.4)


@pytest.mark.parametrize(("levels", "between"), [(300, 0.3), (300, 1), (900, 3)])
def test_hundreds_of_levels_help_and_rare_ones_are_covered(rng, levels, between):
    codes = (levels * rng.random(3000) ** 2).astype(int)
    mu = rng.normal(rng.normal(3, between, levels)[codes], 0.3)
    z = rng.normal(mu)
    posterior = nm.empirical_bayes(z, 1, covariates=pd.Categorical(codes))
    lower, upper = posterior.interval()
    assert np.mean(((lower <= mu) & (mu <= upper))[np.bincount(codes)[codes] <= 4]) > 0.91
    assert np.sum((posterior.mean() - mu) ** 2) < 0.9 * np.sum((nm.posterior_mean(z, 1) - mu) ** 2)


def test_too_many_columns_are_refused():
    with pytest.raises(ValueError, match=r"1,000 numeric columns and levels in all, and 'id' is a category with 1,001"):
        nm.posterior_mean(np.zeros(1001), 1, covariates={"id": np.arange(1001).astype(str)})
    with pytest.raises(ValueError, match="'covariate 1000' is one too many"):
        nm.posterior_mean(np.zeros(3), 1, covariates=np.ones((3, 1001)))


def test_more_covariates_need_no_more_kernels(rng):
    x = rng.standard_normal((500, 30))
    mu = x.sum(axis=1)
    z = rng.normal(mu)
    assert nm.empirical_bayes(z, 1, covariates=mu).mean().any()
    variants = sum(len(kernel.overloads) for kernel in compiler.KERNELS)
    assert np.mean((nm.empirical_bayes(z, 1, covariates=x).mean() - mu) ** 2) < 0.15
    assert sum(len(kernel.overloads) for kernel in compiler.KERNELS) == variants


def test_slabs_change_nothing(rng, monkeypatch):
    _, z, sigma, x = following(rng, (3, 400))
    expected = nm.posterior_mean(z, sigma, covariates=x, axis=1)
    monkeypatch.setattr(model, "_SLAB", 500)
    assert_array_equal(nm.posterior_mean(z, sigma, covariates=x, axis=1), expected)
    assert nm.posterior_mean(z, sigma, covariates=x, axis=1, out=z) is z
    assert_array_equal(z, expected)


@pytest.mark.parametrize("n", [3000, pytest.param(60_000, marks=pytest.mark.slow)])
def test_neither_the_unit_nor_the_chunks_move_a_trend(rng, n):
    sigma = rng.lognormal(0, 0.7, n)
    z = rng.normal(rng.normal(2 * np.log(sigma), np.sqrt(sigma)), sigma)
    expected = nm.posterior_mean(z, sigma, covariates=np.log(sigma)) / sigma
    for unit in 0.37, 1000:
        scaled = nm.posterior_mean(z * unit, sigma * unit, covariates=np.log(sigma * unit))
        assert_allclose(scaled / (sigma * unit), expected, rtol=0, atol=1e-3)
    chunked = nm.posterior_mean(da.from_array(z, n // 7), sigma, covariates=np.log(sigma))
    assert_allclose(chunked / sigma, expected, rtol=0, atol=1e-3)


def test_intervals_allow_for_the_error_of_the_slopes(rng):
    x = rng.standard_normal((30, 40, 5))
    mu = rng.normal(1.5 * x[..., 0], 0.5)
    assert coverage(nm.empirical_bayes(rng.normal(mu), 1, covariates=x, axis=1), mu) > 0.92


def test_a_wild_value_or_another_scale_leaves_the_trend_alone(rng):
    _, z, sigma, x = following(rng, 2000)
    expected = nm.posterior_mean(z, sigma, covariates=x)
    for scale in 1e-300, 1e300:
        scaled = nm.posterior_mean(z * scale, sigma * scale, covariates=(x + 100) * scale) / scale
        assert_allclose(scaled, expected, atol=1e-3)
    z[0] = 1e300
    assert np.mean((nm.posterior_mean(z, sigma, covariates=x) - expected)[1:] ** 2) < 1e-3


def test_the_normal_family_with_covariates_is_a_meta_regression(rng):
    x = rng.standard_normal((3000, 6))
    z = rng.normal(x @ np.arange(6) + 10, np.sqrt(5))
    posterior = nm.empirical_bayes(z, 1, covariates=x, prior="normal")
    assert_allclose(
        list(posterior.trend.centre.values()), np.linalg.lstsq(np.c_[x, np.ones(3000)], z)[0][:6], atol=0.02
    )
    assert_allclose(posterior.prior.sds, 2, atol=0.1)


def test_axis_is_a_loop(rng):
    _, z, sigma, x = following(rng, (400, 3))
    together = nm.empirical_bayes(z, sigma, df=np.array([[3.0, 8, 20]]), covariates=x, axis=0)
    for column, df in enumerate([3, 8, 20]):
        alone = nm.empirical_bayes(z[:, column], sigma[:, column], df=df, covariates=x[:, column])
        assert alone.trend == together.trend[column]
        assert_array_equal(statistics(together)[..., column], statistics(alone))
        assert together.log_likelihood[column] == alone.log_likelihood


@pytest.mark.slow
def test_order_and_chunks_do_not_matter_though_the_data_is_sampled(rng):
    _, z, sigma, x = following(rng, 40_000)
    df = rng.integers(5, 9, z.size)
    expected = nm.posterior_mean(z, sigma, df=df, covariates=x)
    assert_allclose(nm.posterior_mean(z[::-1], sigma[::-1], df=df[::-1], covariates=x[::-1])[::-1], expected, atol=1e-6)
    z, sigma, df, x = (da.from_array(values, 9000) for values in (z, sigma, df, x[:, None]))
    lazy = nm.empirical_bayes(z, sigma, df=df, covariates=x)
    assert all(isinstance(values, da.Array) for values in (lazy.cdf(1), lazy.sf(1), lazy.rvs(2)))
    assert_allclose(lazy.mean(), expected, atol=1e-6)
    assert np.corrcoef(lazy.rvs(2, rng)[1, :9000].compute(), expected[:9000])[0, 1] > 0.9


@pytest.mark.slow
def test_memory_is_bounded_on_memory_maps(rng, tmp_path):
    maps = np.memmap(tmp_path / "data", np.float64, "w+", shape=(4, 6_000_000))
    maps[:] = following(rng, maps.shape[1])
    _, z, sigma, x = maps
    nm.posterior_mean(z[:100], sigma[:100], covariates=x[:100])
    tracemalloc.start()
    nm.posterior_mean(z, sigma, covariates=x, out=z, workers=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < z.nbytes


def test_labels_are_aligned_and_name_the_covariates(rng):
    _, z, sigma, x = following(rng, 300)
    index = pd.Index([f"gene {number}" for number in range(300)], name="gene")
    table = pd.DataFrame({"z": z, "sigma": sigma, "df": rng.integers(4, 9, 300), "dose": x, "age": x**2}, index)
    expected = nm.posterior_mean(z, sigma, df=table.df.to_numpy(), covariates=np.c_[x, x**2])
    back = table[::-1]
    stacked = xr.DataArray(back[["dose", "age"]], dims=["gene", "what"])
    for data, covariates in [
        (table.z, back[["dose", "age"]]),
        (table.z, {"dose": back.dose, "age": back.age}),
        (table.z.to_xarray(), stacked),
        (table.z.to_xarray(), stacked.T),
    ]:
        posterior = nm.empirical_bayes(data, back.sigma, df=back.df, covariates=covariates)
        assert_array_equal(posterior.mean(), expected)
        assert list(posterior.trend.centre) == ["dose", "age"]

    posterior = nm.empirical_bayes(table.z, table.sigma, covariates=back.dose)
    assert list(posterior.trend.centre) == ["dose"]
    assert posterior.sf(back.dose).equals(posterior.sf(x))
    assert posterior.rvs().index.equals(index)


def test_the_plots_show_the_fitted_model(rng):
    _, z, sigma, x = following(rng, 1500)
    posterior = nm.empirical_bayes(z, sigma, df=6, covariates=x)
    assert_array_equal(
        plot.shrinkage(posterior, ax=Figure().add_subplot()).lines[0].get_ydata(), posterior.mean()[np.argsort(z)]
    )
    ax = plot.prior(posterior, ax=Figure().add_subplot())
    histogram, edges, _ = ax.patches[0].get_data()
    assert_allclose(np.interp((edges[1:] + edges[:-1]) / 2, *ax.lines[0].get_data()), histogram, atol=0.03)


@pytest.mark.parametrize("chunk", [np.asarray, da.from_array])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"df": -1}, "df must be above 0"),
        ({"df": np.nan}, "df must be above 0"),
        ({"df": [3, -1, 3]}, "df must be at least 0, but is negative at index 1"),
        ({"df": [3, 3]}, "df has shape"),
        ({"df": 3, "sigma": 0}, "with df, some element must have both sigma and df above 0"),
        ({"df": 3, "sigma": [1, -1, 1]}, "sigma must be at least 0"),
        ({"covariates": [1, 2]}, r"covariates must have a value for each element, .* shape \(2,\)"),
        ({"covariates": np.ones((2, 3))}, "covariates must have a value for each element"),
        ({"covariates": np.ones((3, 1, 1))}, "covariates has shape"),
        ({"covariates": [1, 2, np.nan]}, "covariates must be finite, but 'covariate' is not at index 2"),
        ({"covariates": {"age": [np.inf, 2, 3]}}, "covariates must be finite, but 'age' is not at index 0"),
        ({"covariates": [1, 2, 3], "prior": PRIOR}, "cannot follow covariates"),
    ],
)
def test_bad_arguments_are_refused(chunk, options, message):
    with pytest.raises(ValueError, match=message):
        nm.empirical_bayes(chunk(np.array([1.0, 2.0, 3.0])), **{"sigma": 1, **options})


def test_a_missing_element_needs_no_covariate():
    assert np.isnan(nm.posterior_mean([1, 2, np.nan], 1, covariates=[1, 2, np.nan])).tolist() == [False, False, True]
