import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastnmm as nm


def test_experiment_means(rng):
    table = np.array([[1, 10, 5], [3, np.nan, 5], [8, 14, 8]])
    means, sigma = nm.experiment_means(table)
    assert_allclose(means, [4, 12, 6])
    assert_allclose(sigma, np.sqrt((26 + 8 + 6) / 5 / np.array([3, 2, 3])))
    assert_allclose(nm.experiment_means(table.T, axis=1, pooled=False).sigma, np.sqrt([13 / 3, 8 / 2, 3 / 3]))
    truth = rng.standard_normal(500) / 2
    means, sigma = nm.experiment_means(truth + 2 * rng.standard_normal((6, 500)))
    for shrink in nm.james_stein, nm.sure_shrink:
        assert np.sum((shrink(means, sigma) - truth) ** 2) < 0.5 * np.sum((means - truth) ** 2)


def test_the_degrees_of_freedom_go_with_the_result():
    table = pd.DataFrame([[1, 10, 5], [3, np.nan, 5], [8, 14, 8]], columns=list("abc"))
    assert nm.experiment_means(table).df.to_dict() == {"a": 5, "b": 5, "c": 5}
    apart = nm.experiment_means(table, pooled=False)
    for result in apart, pickle.loads(pickle.dumps(apart)), apart._replace(means=0):
        assert len(result) == 2
        assert result.df.to_dict() == {"a": 2, "b": 1, "c": 2}


@pytest.mark.parametrize(
    ("table", "pooled", "message"),
    [
        ([[1, np.nan], [2, np.nan]], True, "no measurements of quantity 1"),
        ([[1, 2], [2, np.nan]], False, "fewer than two"),
        ([[1, 2]], True, "two measurements"),
        ([[1, 2], [np.inf, 1]], True, r"\(1, 0\)"),
    ],
)
def test_tables_that_say_too_little(table, pooled, message):
    with pytest.raises(ValueError, match=message):
        nm.experiment_means(table, pooled=pooled)


def test_smoother_sigma(rng):
    y, smoother = rng.standard_normal(30), np.tril(rng.random((30, 30))) / 10
    freedom = 30 - 2 * np.trace(smoother) + np.trace(smoother.T @ smoother)
    assert_allclose(nm.smoother_sigma(y, smoother), np.sqrt(np.sum((y - smoother @ y) ** 2) / freedom))
    with pytest.raises(ValueError, match="no residuals"):
        nm.smoother_sigma(y, np.eye(30))


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170, 1e300])
def test_the_answer_at_any_scale_is_the_answer_at_scale_one(rng, scale):
    table = rng.standard_normal((4, 30))
    for pooled in True, False:
        scaled = nm.experiment_means(table * scale, pooled=pooled)
        assert_allclose(np.divide(scaled, scale), nm.experiment_means(table, pooled=pooled))
    smoother = np.full((30, 30), 1 / 30)
    assert_allclose(nm.smoother_sigma(table[0] * scale, smoother) / scale, np.std(table[0], ddof=1))


def test_quantities_of_very_different_sizes():
    table = np.array([[1e300, 1e-300, 1], [1e300, 3e-300, 3]])
    assert_allclose(nm.experiment_means(table, pooled=False).sigma, [0, 1e-300, 1])
    assert_allclose(nm.experiment_means(table).sigma, np.sqrt(2 / 3 / 2))
