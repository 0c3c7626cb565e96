import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastnmm as nm
from tests.conftest import sparse

MU = np.array([0, 0, 0.3, -0.5, 1, 1, 2.5, -4]) / 2


@pytest.mark.parametrize("sigma", [1.5, np.linspace(1, 2, 300)])
def test_replicates_are_the_stream_and_estimators_share_them(rng, sigma):
    mu, seen = sparse(rng, 300), []

    def vandal(z, sigma):
        seen.append((z.copy(), threading.get_ident()))
        z *= 0
        sigma *= 0
        return z

    result = nm.simulate_risk(
        {"vandal": vandal, 2: nm.sure_shrink, "ufunc": np.positive}, mu, sigma, replicates=1001, rng=3
    )
    z = mu + sigma * nm.normal((1001, 300), rng=3)
    assert_array_equal([row for row, _ in seen], z)
    assert {thread for _, thread in seen} == {threading.get_ident()}
    assert_allclose(result.losses[2], [np.sum((nm.sure_shrink(row, sigma) - mu) ** 2) for row in z], rtol=1e-12)
    assert_allclose(result.stderr["ufunc"], stats.sem(np.sum((z - mu) ** 2, axis=1)))
    for workers in None, 1, 2, 3, 7:
        assert_array_equal(
            nm.simulate_risk(nm.sure_shrink, mu, sigma, replicates=1001, rng=3, workers=workers).losses,
            result.losses[2],
        )


def test_a_users_estimator_runs_on_threads_when_asked_and_may_call_us():
    both = threading.Barrier(2, timeout=60)

    def nested(z, sigma, axis):
        both.wait()
        return nm.sure_shrink(z, sigma, axis=axis, workers=4)

    options = {"mu": np.zeros(300_000), "sigma": 1, "replicates": 4, "rng": 0}
    assert nm.simulate_risk(nested, workers=2, **options).risk == nm.simulate_risk(nm.sure_shrink, **options).risk


@pytest.mark.parametrize("workers", [None, 2])
def test_a_faulty_estimator_is_named(workers):
    mine = KeyError("mine")

    def raises(z):
        raise mine

    with pytest.raises(KeyError) as caught:
        nm.simulate_risk(raises, MU, 1, workers=workers)
    assert caught.value is mine
    with pytest.raises(ValueError, match=r"'short' returned shape \(7,\)"):
        nm.simulate_risk({"fine": nm.james_stein, "short": lambda z: z[1:]}, MU, 1, workers=workers)
    for holes in lambda z: np.where(z > 4, np.nan, z), lambda z, axis: np.where(z > 4, np.nan, z):
        replicate, index = np.argwhere(MU + nm.normal((5000, 8), rng=0) > 4)[0]
        with pytest.raises(ValueError, match=f"<lambda>.* NaN .* index {index} of replicate {replicate}$"):
            nm.simulate_risk(holes, MU, 1, replicates=5000, rng=0, workers=workers)
