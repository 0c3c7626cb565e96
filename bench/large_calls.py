"""The large calls that should keep many cores busy, with their floors. `cores` and `serial` measure them."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pywt

import fastnmm as nm
from bench.estimators import own_james_stein, own_threshold, sparse_means
from bench.peers.thresholds import _soft_threshold_loop, soft_sure_in_prange
from bench.table import sparse


class Data:
    """The calls' arguments, at a share of their full size. Each is made when it is first needed."""

    def __init__(self, scale):
        self.scale = scale

    def count(self, full):
        return math.ceil(full * self.scale)

    def z(self, n):
        return sparse(self.count(1e8))[: self.count(n)]

    def rows(self, count):
        return self.z(1e8)[: 1000 * self.count(count)].reshape(-1, 1000)

    def sigmas(self, n):
        return 0.5 + abs(nm.normal(self.count(n), rng=1))

    def out(self, n):
        return self._output[: self.count(n)]

    @functools.cached_property
    def _output(self):
        return np.ones(self.count(1e8))

    @functools.cached_property
    def _scene(self):
        return np.tile(pywt.data.camera(), (self.count(8), 8)).astype(np.float32)

    @functools.cached_property
    def image(self):
        return self._scene + nm.normal(self._scene.shape, sigma=25, rng=0, dtype=np.float32)

    def photon_counts(self):
        return np.random.default_rng(0).poisson(self._scene / 8).astype(np.float32) * 8

    def patches(self, count):
        return self.image.reshape(-1, 64, 64, 64).swapaxes(1, 2).reshape(-1, 64, 64)[: self.count(count)].copy()


class LargeCall(NamedTuple):
    name: str
    floor: float | None  # of the speed-up on 16 cores; None if it is small, is bound by memory, or is a user's Python
    goal: float | None
    prepare: Callable  # takes `Data`, and returns a function of `workers`
    prange: Callable | None = None  # takes `Data`, and returns a hand-written loop that does the same work


def soft_threshold(size, n):
    return LargeCall(
        f"`soft_threshold`, {size}",
        None,
        None,
        lambda data: partial(nm.soft_threshold, data.z(n), 1.0, out=data.out(n)),
        lambda data: partial(_soft_threshold_loop, data.z(n), 1.0, data.out(n)),
    )


def search(size, floor, goal, n):
    return LargeCall(f"`sure_threshold`, {size}", floor, goal, lambda data: partial(nm.sure_threshold, data.z(n), 1.0))


def simulation(name, floor, goal, estimator, replicates, n=1000):
    def prepare(data):
        return partial(nm.simulate_risk, estimator, sparse_means(n), 1, replicates=data.count(replicates), rng=0)

    return LargeCall(f"`simulate_risk` of {name}", floor, goal, prepare)


def denoising(name, floor, goal, make, **options):
    return LargeCall(f"`denoise`, {name}", floor, goal, lambda data: partial(nm.denoise, make(data), **options))


LARGE_CALLS = [
    soft_threshold("10⁸", 1e8),
    soft_threshold("10⁶", 1e6),
    LargeCall(
        "`soft_sure`, 10⁸",
        None,
        None,
        lambda data: partial(nm.soft_sure, data.z(1e8), 1.0, 1.0),
        lambda data: partial(soft_sure_in_prange, data.z(1e8), 1.0, 1.0),
    ),
    search("10⁸", 8, 11, 1e8),
    search("10⁷", 6, 10, 1e7),
    search("10⁶", None, None, 1e6),
    LargeCall(
        "`sure_threshold`, 10⁴ rows of 10³", 8, 14, lambda data: partial(nm.sure_threshold, data.rows(1e4), 1.0, axis=1)
    ),
    LargeCall(
        "`sure_threshold`, 10⁷, a sigma each",
        6,
        10,
        lambda data: partial(nm.sure_threshold, data.z(1e7), data.sigmas(1e7)),
    ),
    LargeCall("`estimate_sigma`, 10⁸", 8, 11, lambda data: partial(nm.estimate_sigma, data.z(1e8))),
    LargeCall(
        "`posterior_mean`, 10⁸", 11, 15, lambda data: partial(nm.posterior_mean, data.z(1e8), 1.0, out=data.out(1e8))
    ),
    LargeCall(
        "`posterior_mean`, 300 rows of 10³", 8, 14, lambda data: partial(nm.posterior_mean, data.rows(300), 1.0, axis=1)
    ),
    LargeCall("`normal`, 10⁸", None, None, lambda data: partial(nm.normal, out=data.out(1e8), rng=0)),
    LargeCall("`gaussian_max`, 10⁹", 11, 15, lambda data: partial(nm.gaussian_max, data.count(1e9), rng=0)),
    LargeCall(
        "`correlated_max`, 200 series of 10⁵",
        8,
        14,
        lambda data: partial(nm.correlated_max, autocov=0.9 ** np.arange(10**5), size=data.count(200), rng=0),
    ),
    simulation("`james_stein`, 10⁵ × 10³", 11, 15, nm.james_stein, 1e5),
    simulation("`sure_shrink`, 10⁵ × 10³", 11, 15, nm.sure_shrink, 1e5),
    simulation("`posterior_mean`, 300 × 10³", 8, 14, nm.posterior_mean, 300),
    simulation("your `njit` estimator, 10⁶ × 10³", 8, 15, own_james_stein, 1e6),
    simulation("your `njit` estimator, 10⁷ × 10", 8, 15, own_james_stein, 1e7, n=10),
    simulation("your Python estimator, 2·10⁴ × 10³", None, None, own_threshold, 2e4),
    denoising("512²", None, None, lambda data: data.image[:512, :512]),
    denoising("4096²", 10, 14, lambda data: data.image),
    denoising("4096² of photon counts", 8, 14, Data.photon_counts),
    denoising('4096², `method="sure"`', 6, 14, lambda data: data.image, method="sure"),
    denoising("256³", 8, 14, lambda data: data.image.reshape(-1, 256, 256)),
    denoising("1024 images of 64²", 8, 14, lambda data: data.patches(1024), axes=(1, 2)),
]


def add_arguments(parser):
    parser.add_argument("phrases", nargs="*", help="take only the rows whose names have all the words of one of these")
    parser.add_argument("--scale", type=float, default=1, help="use this share of the data, and judge nothing")


def chosen(phrases):
    """Return the calls that any of the phrases names, or all of them if there is no phrase."""

    def is_named(call, phrase):
        return all(word in call.name for word in phrase.split())

    for phrase in phrases:
        if not any(is_named(call, phrase) for call in LARGE_CALLS):
            raise SystemExit(f"No row has all the words of {phrase!r}.")
    return [call for call in LARGE_CALLS if not phrases or any(is_named(call, phrase) for phrase in phrases)]
