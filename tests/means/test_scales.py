"""Every answer at any scale is the answer at scale 1, rescaled: an infinity or 0 only if that is out of range."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastnmm as nm
from tests.conftest import sparse


def spread(z, sigma):
    return sigma * np.linspace(0.5, 1.5, z.size)


# The power of the scale that each result has, and the call on values and sigma.
CALLS = {
    "soft_threshold": (1, lambda z, s: nm.soft_threshold(z, s)),
    "complex": (1, lambda z, s: nm.soft_threshold(z + 1j * z[::-1], s).real),
    "sure_shrink": (1, lambda z, s: nm.sure_shrink(z, s, hybrid=True)),
    "unequal threshold": (1, lambda z, s: nm.sure_threshold(z, spread(z, s)).threshold),
    "estimate_sigma": (1, lambda z, s: nm.estimate_sigma(z)),
    "fdr_threshold": (1, lambda z, s: nm.fdr_threshold(z, s)),
    "james_stein": (1, lambda z, s: nm.james_stein(z + 1e5 * s, s, target="mean")),
    "oracle factor": (0, lambda z, s: nm.oracle_factor(z, s).factor),
    "unequal oracle factor": (0, lambda z, s: nm.oracle_factor(z, spread(z, s)).factor),
    "oracle risk": (2, lambda z, s: nm.oracle_factor(z, s).risk),
    "soft_sure": (2, lambda z, s: nm.soft_sure(z, s, s)),
    "minimum": (2, lambda z, s: nm.sure_threshold(z, s).sure),
    "unequal minimum": (2, lambda z, s: nm.sure_threshold(z, spread(z, s)).sure),
    "curve": (2, lambda z, s: nm.sure_curve(z, s).sure),
    "unequal curve": (2, lambda z, s: nm.sure_curve(z, spread(z, s)).sure),
    "grid": (2, lambda z, s: nm.sure_curve(z, s, [0, s, 9 * s]).sure),
    "unequal grid": (2, lambda z, s: nm.sure_curve(z, spread(z, s), [0, s, 9 * s]).sure),
    "soft_risk": (2, lambda z, s: nm.soft_risk(z, s, s)),
    "hard_risk": (2, lambda z, s: nm.hard_risk(z, s, s)),
    "linear_sure": (2, lambda z, s: nm.linear_sure(z, 0.25, s)),
    "linear_risk": (2, lambda z, s: nm.linear_risk(z, 0.25, spread(z, s))),
    "james_stein_sure": (2, lambda z, s: nm.james_stein_sure(z, s)),
    "james_stein_risk": (2, lambda z, s: nm.james_stein_risk(z, s)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("exponent", [-996, -660, -480, 480, 506, 660, 996])
def test_any_scale(rng, name, exponent):
    power, call = CALLS[name]
    z = sparse(rng, 5000)
    with np.errstate(over="ignore"):
        expected = np.ldexp(call(z, 1.0), power * exponent)
    assert_allclose(call(np.ldexp(z, exponent), 2.0**exponent), expected, rtol=1e-12)


def test_one_huge_value_spoils_no_other_threshold():
    assert nm.sure_curve([0.5, 1e200], 1).sure.tolist() == [2, 0.5, np.inf]
    assert nm.sure_curve([0.5, 1e200], 1, [0.5, 1e200]).sure.tolist() == [0.5, np.inf]
    assert nm.sure_curve([0.5, 1e200], [1, 1]).sure.tolist() == [2, 0.5, np.inf]
    assert nm.sure_threshold([0.5, 1e200], [1, 1]) == (0.5, 0.5)
