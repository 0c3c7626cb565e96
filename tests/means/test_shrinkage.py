from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import fastnmm as nm
from tests import naive
from tests.conftest import figures, sparse

MU = np.array([0, 0, 0.3, -0.5, 1, 1, 2.5, -4]) / 2


TARGETS = {"zero": 0.0, "point": -0.4, "vector": np.linspace(-1, 1, 8), "mean": "mean"}


def as_row(value):
    return value[None] if np.ndim(value) else value


def assert_agree(estimator, sure, risk, sigma):
    """The loss and SURE both average to the risk."""
    simulated = nm.simulate_risk(estimator, MU, sigma, replicates=200_000, rng=1)
    sures = sure(MU + sigma * nm.normal((200_000, MU.size), rng=1))
    assert abs(simulated.risk - risk) < 4 * simulated.stderr < 0.02 * risk
    assert abs(sures.mean() - risk) < 4 * stats.sem(sures) < 0.05 * risk


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("positive", [False, True])
def test_james_stein(rng, target, positive):
    options = {"target": as_row(target), "positive": positive}
    z = MU + rng.standard_normal((50, 8))
    assert_allclose(
        nm.james_stein(z, 1.3, axis=1, **options),
        [naive.james_stein(row, 1.3, target, positive) for row in z],
        atol=1e-12,
    )
    risk = nm.james_stein_risk(MU, 0.8, target=target, positive=positive)
    assert_agree(
        partial(nm.james_stein, **options), lambda z: nm.james_stein_sure(z, 0.8, axis=1, **options), risk, 0.8
    )


@pytest.mark.parametrize("sigma", [0.8, np.linspace(0.5, 1, 8)])
def test_soft_and_linear(sigma):
    factor = np.linspace(-0.2, 1.2, 8)
    assert_agree(
        lambda z, axis: nm.soft_threshold(z, 0.9),
        lambda z: nm.soft_sure(z, 0.9, as_row(sigma), axis=1),
        nm.soft_risk(MU, 0.9, sigma),
        sigma,
    )
    assert_agree(
        lambda z, axis: factor * z,
        lambda z: nm.linear_sure(z, factor[None], as_row(sigma), axis=1),
        nm.linear_risk(MU, factor, sigma),
        sigma,
    )


@pytest.mark.parametrize(("mu", "threshold", "sigma"), [(0, 0, 1), (0, 6, 1), (-1.5, 2, 0.7), (30, 1, 2), (3, 3, 0.1)])
def test_threshold_risks_match_quadrature(mu, threshold, sigma):
    for risk, rule in (nm.soft_risk, naive.soft_threshold), (nm.hard_risk, naive.hard_threshold):
        loss = lambda z, rule=rule: (rule(z, threshold) - mu) ** 2 * stats.norm.pdf(z, mu, sigma)  # noqa: E731
        ends = mu - 14 * sigma, mu + 14 * sigma
        expected, _ = integrate.quad(
            loss, *ends, points=np.clip([-threshold, threshold], *ends), epsabs=0, epsrel=1e-12
        )
        assert_allclose(risk([mu], threshold, sigma), expected, rtol=1e-10)


def test_risks_at_the_extremes():
    mu = [1.0, -3.0]
    assert nm.soft_risk(mu, np.inf, 1) == nm.hard_risk(mu, np.inf, 1) == 10
    assert (nm.soft_risk(mu, 2, 0), nm.hard_risk(mu, 2, 0), nm.soft_risk([1e300], 2, 1)) == (5, 1, 5)
    assert nm.james_stein_risk(MU, 0) == nm.james_stein_sure(MU, 0) == 0
    assert nm.james_stein_risk(MU * 1e200, 1) == pytest.approx(8)
    assert nm.oracle_factor([0, 0], 1) == (0, 0)
    assert nm.oracle_factor([0, 0], 0) == (1, 0)
    for risk in nm.soft_risk, nm.linear_risk:
        with pytest.raises(ValueError, match="mu has a NaN or an infinity at index 1"):
            risk([0, np.inf], 1, 1)


@given(st.integers(3, 3000), st.floats(0, 300), st.floats(0.1, 10))
def test_james_stein_lies_between_the_oracle_and_the_data(n, length, sigma):
    mu = np.full(n, sigma * length / np.sqrt(n))
    plain, positive = (nm.james_stein_risk(mu, sigma, positive=flag) for flag in (False, True))
    factor, oracle = nm.oracle_factor(mu, sigma)
    assert oracle <= positive <= plain * (1 + 1e-12) < n * sigma**2
    assert oracle == pytest.approx(nm.linear_risk(mu, factor, sigma))
    assert nm.james_stein_risk(0 * mu, sigma, positive=False) == pytest.approx(2 * sigma**2)
    inverse, _ = integrate.quad(
        lambda t: np.exp(-(n - 2) * t / 2 + length**2 / 2 * np.expm1(-t)) / 2,
        0,
        80,
        points=10.0 ** np.arange(-5, 2),
        epsabs=0,
        epsrel=1e-12,
        limit=200,
    )
    assert plain == pytest.approx(sigma**2 * (n - (n - 2) ** 2 * inverse), rel=1e-7)


@pytest.mark.parametrize("positive", [False, True])
def test_james_stein_on_awkward_input(rng, positive):
    shrink, z = partial(nm.james_stein, positive=positive), sparse(rng, 400_000)
    assert_array_equal(shrink(np.zeros(5), 1), 0)
    for few, target in ([], 0), ([0.1], 0), ([0.1, 0.2], 5), ([0.1, 0.2, 0.4], "mean"):
        assert_array_equal(shrink(few, 1, target=target), few)
        assert nm.james_stein_sure(few, 2, target=target, positive=positive) == 4 * len(few)
    assert_array_equal(shrink(z, 0, target=3), z)
    assert_array_equal(shrink(z, np.ones(z.size), workers=3), shrink(z, 1, workers=1))
    for scale in 2.0**-900, 2.0**900:
        assert_array_equal(shrink(z * scale, scale), shrink(z, 1) * scale)
    with pytest.raises(ValueError, match="one sigma for each vector"):
        shrink(z, rng.random(z.size))
    with pytest.raises(ValueError, match="target"):
        shrink(z, 1, target="median")


def test_efron_and_morris():
    """Hits in 45 at-bats of 18 players, and the estimates published in JASA 70 (1975)."""
    hits = np.array([18, 17, 16, 15, 14, 14, 13, 12, 11, 11, 10, 10, 10, 10, 10, 9, 8, 7])
    published = [290, 286, 281, 277, 273, 273, 268, 264, 259, 259, 254, 254, 254, 254, 254, 249, 244, 239]
    shrunk = nm.james_stein(np.sqrt(45) * np.arcsin(2 * hits / 45 - 1), 1, target="mean")
    assert_allclose((np.sin(shrunk / np.sqrt(45)) + 1) / 2, np.divide(published, 1000), atol=5e-4)


def test_minimax_thresholds():
    known = figures("minimax")
    assert_allclose([nm.minimax_threshold(n, 2) for n in known["n"]], np.multiply(2, known["threshold"]), rtol=1e-10)
    assert nm.minimax_threshold(1e18, 1) < nm.universal_threshold(1e18, 1)


@pytest.mark.parametrize("column", range(12))
def test_the_sparse_means_table(column):
    table = figures("sparse_means")
    mu = np.where(np.arange(1000) < table["nonzero"][column], table["value"][column], 0)
    rules = {
        "sure": nm.sure_shrink,
        "universal_soft": lambda z, axis: nm.soft_threshold(z, nm.universal_threshold(1000, 1)),
        "fdr_0.1": lambda z, axis: nm.hard_threshold(z, nm.fdr_threshold(z, 1, q=0.1, axis=axis, keepdims=True)),
    }
    result = nm.simulate_risk(rules, mu, 1, rng=column)
    for row in table["rows"]:
        assert abs(result.risk[row["rule"]] - row["mean"][column]) < 4 * np.sqrt(2) * result.stderr[row["rule"]]
        assert result.losses[row["rule"]].std() == pytest.approx(row["sd"][column], rel=0.2)
