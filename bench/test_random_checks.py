"""The check that the races of normal draws make can fail."""

import numpy as np
import pytest

from bench.rows.random import same_quantiles


@pytest.mark.parametrize(("n", "mean", "sigma"), [(100, 0.7, 1), (2**16, 0.7, 1), (2**16, 0.03, 1), (2**16, 0, 1.05)])
def test_draws_from_another_law_are_rejected(n, mean, sigma):
    ours, theirs = np.random.default_rng(0).standard_normal((2, n))
    same_quantiles(ours, theirs)
    with pytest.raises(AssertionError):
        same_quantiles(mean + sigma * ours, theirs)
