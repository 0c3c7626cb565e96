import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastnmm as nm
from tests.conftest import sparse


@numba.njit(parallel=True)
def users_loop(z, out, sures):
    for row in numba.prange(len(z)):
        threshold, sure = nm.jit.sure_threshold(z[row], 1)
        out[0, row], out[1, row] = nm.jit.soft_threshold(z[row], threshold), nm.jit.james_stein(z[row], 1.0)
        sures[0, row], sures[1, row] = sure, nm.jit.soft_sure(z[row], 1, 1)


@pytest.mark.parametrize("layout", [np.asarray, lambda z: np.int16(3 * z)[:, ::2]])
def test_kernels_in_a_users_parallel_loop(rng, layout):
    z = layout(sparse(rng, 20, 501))
    out, sures = np.empty((2, *z.shape)), np.empty((2, len(z)))
    users_loop(z, out, sures)
    assert_array_equal(out, [nm.sure_shrink(z, 1, axis=1), nm.james_stein(z, 1, axis=1)])
    assert_array_equal(sures, [nm.sure_threshold(z, 1, axis=1).sure, nm.soft_sure(z, 1, 1, axis=1)])


def test_kernels_refuse_bad_input():
    with pytest.raises(ValueError, match="index 1"):
        nm.jit.sure_threshold(np.array([1, np.nan]), 1)
    with pytest.raises(ValueError, match="sigma"):
        nm.jit.james_stein(np.ones(3), -1.0)
    with pytest.raises(ValueError, match="empty"):
        nm.jit.sure_threshold(np.ones(0), 1)
