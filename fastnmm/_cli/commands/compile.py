"""Compile every kernel now, so that no later call has to: for a container image, or before a cluster starts."""

import argparse
import functools
import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import fastnmm as nm
from fastnmm._cli.report import Report
from fastnmm._engine import tasks
from fastnmm._engine.blocks import SHORT
from fastnmm._kernels import compiler
from fastnmm._types import Array

# The calls below use every variant of every kernel. Awkward input is converted a block at a time, so variants differ
# only in the float type, and in whether parameters are numbers or arrays. Long vectors have kernels of their own.
FloatType = type[np.float32] | type[np.float64]
LONG = 2 * SHORT  # elements, which make two tasks


def _sparse(shape: tuple[int, ...], dtype: FloatType) -> Array:
    """Return standard normals, with 3 added to a tenth."""
    rng = np.random.default_rng(0)
    return np.asarray(rng.standard_normal(shape) + 3 * (rng.random(shape) < 0.1), dtype)


def _maps_and_sums(dtype: FloatType) -> None:
    z = _sparse((2, 100), dtype)
    for sigma in 1.0, np.array([[1.0], [2.0]]):
        axis = None if isinstance(sigma, float) else 1
        nm.soft_threshold(z, sigma)
        nm.hard_threshold(z, sigma)
        nm.soft_threshold(1j * z, sigma)
        nm.soft_sure(z, 1, 1e200 * sigma)  # which overflows, and is then added up in another unit
        nm.soft_risk(z, 1, sigma)
        nm.james_stein(z, sigma, axis=axis, target="mean")
    nm.soft_threshold(_sparse((LONG,), dtype), 1, workers=2)


def _searches(dtype: FloatType) -> None:
    for length in 100, LONG:
        z = _sparse((2, length), dtype)
        unequal = np.random.default_rng(0).uniform(0.5, 1.5, z.shape).astype(dtype)
        nm.estimate_sigma(z)
        nm.sure_threshold(z, unequal)
        nm.sure_threshold(z, unequal, axis=1)
        nm.sure_threshold(z, 1)
        for sigma in 1.0, np.array([[1.0], [2.0]]):
            nm.sure_threshold(z, sigma, axis=1)
            nm.fdr_threshold(z, sigma, axis=1)


def _bayes(dtype: FloatType) -> None:
    z = _sparse((LONG,), dtype)
    for sigma in 1.0, 1 + np.abs(z):
        posterior = nm.empirical_bayes(z, sigma)
        posterior.mean()
        _ = posterior.log_likelihood
    nm.empirical_bayes(z[:100], 1, covariates=z[:100]).mean()
    nm.posterior_mean(z[:100], 1)
    nm.empirical_bayes(1e4 * z, 1, prior="normal")  # so spread out that its cells must be widened


def _denoising(dtype: FloatType) -> None:
    image = _sparse((96, 96, 3), dtype)
    nm.denoise(image, channel_axis=-1)
    nm.denoise(image, 1, channel_axis=-1, method="sure")
    nm.denoise(image, channel_axis=-1, method="bayes")
    nm.denoise(np.abs(image), channel_axis=-1, noise="poisson")
    nm.denoise(np.abs(image), channel_axis=-1, noise="poisson", method="universal")
    nm.denoise(image, channel_axis=-1, noise="correlated")
    nm.denoise(image.reshape(24, 24, -1), noise="poisson-gaussian")  # a volume has a view of its own
    nm.denoise(nm.normal((1024, 1024), rng=0, dtype=dtype))  # large enough to be fitted on some of its lines
    with warnings.catch_warnings(action="ignore"):  # a walk is left as it is, once its spectrum has been scored
        nm.denoise(nm.normal((96, 96), rng=0, dtype=dtype).cumsum(axis=0))
    nm.denoise(_sparse((100,), dtype))
    nm.denoise(_sparse((5000,), dtype))  # long enough for cosines


def _random() -> None:
    nm.normal(1, rng=0)
    nm.normal(1, rng=0, dtype=np.float32)
    nm.gaussian_max(1, rng=0)
    for estimator in nm.james_stein, nm.sure_shrink, functools.partial(nm.soft_threshold, threshold=1), np.positive:
        nm.simulate_risk(estimator, np.zeros(10), 1, replicates=2, rng=0)


# The slowest come first, so that the processes finish together.
_SUBJECTS = _denoising, _bayes, _searches, _maps_and_sums
PARTS: list[Callable[[], None]] = [
    *(functools.partial(subject, dtype) for subject in _SUBJECTS for dtype in (np.float64, np.float32)),
    _random,
]


def warm_up(part: Callable[[], None]) -> set[Path]:
    """Make some of the calls, and return the files of all the kernels that this process has used."""
    compiler.NOTICE.given = True  # whoever asked for this knows
    part()
    return compiler.cached_files()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> Report:
    # numba compiles on one thread, so the subjects are shared among processes.
    count = min(tasks.thread_count(options.workers), len(PARTS))
    files = set()
    with (
        ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as processes,
        tasks.progress_bar(len(PARTS), "parts", options.progress) as advance,
    ):
        for saved in processes.map(warm_up, PARTS):
            files |= saved
            advance(1)
    return {
        "folder": sorted({str(file.parent) for file in files}),
        "kernels": len(files),
        "MB": round(sum(file.stat().st_size for file in files) / 1e6, 1),
    }
