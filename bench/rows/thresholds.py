"""Thresholds, SURE and the exact searches."""

import dask.array as da
import numpy as np
import pywt

import fastnmm as nm
from bench.peers import thresholds as peers
from bench.table import MB, Race, growth, power, row, same, search_memory, sparse

PRANGE = "a numba `prange` loop with `fastmath`"

# Checking the arguments takes about 3 µs, which is most of a small call.
AGAINST_NUMPY = {3: (0.7, 2)} | dict.fromkeys([4, 5, 6, 7], (1, 2))
AGAINST_PRANGE = dict.fromkeys([3, 4, 5], (0.25, 1)) | {6: (0.75, 1.3)} | dict.fromkeys([7, 8], (0.85, 1.3))


def at_sizes(work, peer, targets):
    """Add a row for each power of ten in `targets`, which gives its floor and its goal."""

    def add(prepare):
        for exponent, (floor, goal) in targets.items():
            row(f"{work}, {power(exponent)}", peer, 10**exponent, floor, goal)(prepare)
        return prepare

    return add


@at_sizes("`soft_threshold`", "`pywt.threshold`", AGAINST_NUMPY)
@row("`soft_threshold`, 10⁸", "`pywt.threshold`", 10**8, 7, 14)
def soft_threshold(n):
    z = sparse(n)
    return Race(lambda: nm.soft_threshold(z, 1.0), lambda: pywt.threshold(z, 1.0))


@row("`soft_threshold`, 10⁸", "`z - np.clip(z, -t, t)`", 10**8, 3, 6)
def soft_threshold_against_clip(n):
    z = sparse(n)
    return Race(lambda: nm.soft_threshold(z, 1.0), lambda: z - np.clip(z, -1.0, 1.0))


@at_sizes("`soft_threshold`", PRANGE, AGAINST_PRANGE)
def soft_threshold_against_prange(n):
    z = sparse(n)
    return Race(lambda: nm.soft_threshold(z, 1.0), lambda: peers.soft_threshold_in_prange(z, 1.0))


@at_sizes("`soft_sure`", PRANGE, AGAINST_PRANGE)
def soft_sure_against_prange(n):
    z = sparse(n)
    return Race(lambda: nm.soft_sure(z, 1.0, 1.0), lambda: peers.soft_sure_in_prange(z, 1.0, 1.0))


@row("`soft_threshold`, 10⁸, `out=`", "`np.copyto` on two threads", 10**8, 0.45, 0.95)
def soft_threshold_out(n):
    z, out, copy = sparse(n), np.ones(n), np.ones(n)
    return Race(
        lambda: nm.soft_threshold(z, 1.0, out=out),
        lambda: peers.copy_on_two_threads(z, copy),
        lambda ours, _: same(ours, pywt.threshold(copy, 1.0)),
        64 * MB,
    )


@at_sizes("`soft_sure`", "the NumPy expression", AGAINST_NUMPY)
@row("`soft_sure`, 10⁸", "the NumPy expression", 10**8, 11, 20)
def soft_sure(n):
    z = sparse(n)
    return Race(lambda: nm.soft_sure(z, 1.0, 1.0), lambda: peers.soft_sure(z, 1.0, 1.0), memory=64 * MB)


@row("`soft_sure`, 10⁸", "`max` on two threads", 10**8, 0.75, 1)
def soft_sure_limit(n):
    z = sparse(n)
    return Race(
        lambda: nm.soft_sure(z, 1.0, 1.0),
        lambda: peers.max_on_two_threads(z),
        lambda ours, _: same(ours, peers.soft_sure(z, 1.0, 1.0)),
    )


SORT = "NumPy sort, cumsum, argmin"


@at_sizes("`sure_threshold`", SORT, AGAINST_NUMPY)
@row("`sure_threshold`, 10⁴ rows of 10³", SORT, 10**7, 4, 10, make=lambda n: sparse(n).reshape(-1, 1000))
@row("`sure_threshold`, 10⁸ whole numbers", SORT, 10**8, 5, 30, make=lambda n: sparse(n).round())
@row("`sure_threshold`, 10⁸ of 30σ signals", SORT, 10**8, 5, 30, make=lambda n: nm.normal(n, sigma=30, rng=1))
@row("`sure_threshold`, 10⁸ of pure noise", SORT, 10**8, 5, 30, make=lambda n: nm.normal(n, rng=1))
@row("`sure_threshold`, 10⁸", SORT, 10**8, 22, 60)
def sure_threshold(n, make=sparse):
    z = make(n)
    axis = None if z.ndim == 1 else 1

    def agree(ours, theirs):  # the peer's running sum drifts, so it may pick a neighbour that is all but as good
        at_theirs = nm.soft_sure(z, np.reshape(theirs, (-1, 1)) if axis else theirs, 1.0, axis=axis)
        assert np.all((ours.sure <= at_theirs + 1e-12 * n) & (at_theirs <= ours.sure + 1e-8 * n))

    return Race(
        lambda: nm.sure_threshold(z, 1.0, axis=axis), lambda: peers.sure_threshold(z, 1.0), agree, search_memory(z)
    )


@row("`sure_shrink`, 10⁸", f"{SORT}, `pywt.threshold`", 10**8, 1)
def sure_shrink(n):
    z = sparse(n)
    return Race(
        lambda: nm.sure_shrink(z, 1.0),
        lambda: pywt.threshold(z, peers.sure_threshold(z, 1.0)),
        memory=search_memory(z),
        into=lambda out: nm.sure_shrink(z, 1.0, out=out),
    )


ARGSORT = "NumPy argsort, cumsum, argmin"


@row("`sure_threshold`, 10³, a sigma for each element", ARGSORT, 10**3, 0.7, 2)
@row("`sure_threshold`, 10⁵, a sigma for each element", ARGSORT, 10**5, 1, 2)
@row("`sure_threshold`, 10⁷, a sigma for each element", ARGSORT, 10**7, 8, 25)
def unequal_sure_threshold(n):
    sigma = np.random.default_rng(1).uniform(0.5, 2, n)
    z = sparse(n) * sigma

    def agree(ours, theirs):
        assert -1e-12 * n <= nm.soft_sure(z, theirs, sigma) - ours.sure <= 1e-8 * n

    return Race(
        lambda: nm.sure_threshold(z, sigma), lambda: peers.unequal_sure_threshold(z, sigma), agree, search_memory(z)
    )


@row("`estimate_sigma`, 10⁸", "`np.median(np.abs(z))`", 10**8, 5, 12)
def estimate_sigma(n):
    z = sparse(n)
    return Race(
        lambda: nm.estimate_sigma(z),
        lambda: np.median(np.abs(z), overwrite_input=True) / 0.6744897501960817,
        memory=search_memory(z),
    )


@row("`sure_threshold`, Dask, 10⁸ in chunks of 10⁷", "itself on NumPy", 10**8, 0.5, 0.9)
def on_dask(n):
    z = sparse(n)
    chunked = da.from_array(z, n // 10, name=False).persist()
    return Race(lambda: nm.sure_threshold(chunked, 1.0), lambda: nm.sure_threshold(z, 1.0), memory=1000 * MB)


growth("soft_threshold", lambda z, **options: nm.soft_threshold(z, 1.0, **options), lambda z: 64 * MB, takes_out=True)
growth("soft_sure", lambda z: nm.soft_sure(z, 1.0, 1.0) / z.size, lambda z: 64 * MB)
growth("sure_threshold", lambda z: nm.sure_threshold(z, 1.0).threshold, search_memory)
growth("estimate_sigma", nm.estimate_sigma, search_memory)
