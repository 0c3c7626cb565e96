"""After `fastnmm compile`, no public call compiles."""

import json
import subprocess
import sys
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage

import fastnmm as nm
from fastnmm._cli.commands.compile import PARTS
from fastnmm._kernels.compiler import KERNELS
from tests.conftest import output_of, python, sparse
from tests.inputs.test_inputs import LAYOUTS

FORMS = LAYOUTS | {
    "float64": np.array,
    "float32": np.float32,
    "uint8": lambda z: np.abs(9 * z).astype(np.uint8),
    "xarray": xr.DataArray,
    "pandas": lambda z: pd.DataFrame(z.reshape(len(z), -1)),
    "Dask": lambda z: da.from_array(z, (2, -1, -1)),
}


def call_on_means(z):
    shape = np.shape(z)
    rows = np.arange(1, shape[0] + 1, dtype=np.float32).reshape(-1, *[1] * (len(shape) - 1))
    for sigma, axis in (1, None), (np.float32(2), 0), (rows, -1), (rows, None):
        for function in nm.soft_threshold, nm.hard_threshold:
            np.asarray(function(z, sigma))
        for function in nm.soft_sure, nm.soft_risk, nm.hard_risk, nm.linear_sure, nm.linear_risk:
            function(z, 1, sigma, axis=axis)
        np.asarray(nm.sure_shrink(z, sigma, axis=axis))
        nm.oracle_factor(z, sigma, axis=axis)
        nm.estimate_sigma(z, axis=axis)
        if axis is not None or sigma is not rows:
            nm.fdr_threshold(z, sigma, axis=axis)
            np.asarray(nm.sure_shrink(z, sigma, axis=axis, hybrid=True))
            np.asarray(nm.james_stein(z, sigma, axis=axis, target="mean", positive=False))
    nm.sure_curve(z, 1, [1, 2])


def call_on_posteriors(z):
    for sigma, prior in (1, "auto"), (np.ones(np.shape(z), int), "npmle"), (2, nm.Prior([1], [0], [1])):
        posterior = nm.empirical_bayes(z, sigma, prior=prior)
        np.asarray([posterior.mean(), posterior.std(), posterior.lfsr(), *posterior.interval()])
        assert np.isfinite(posterior.log_likelihood)
    np.asarray(nm.posterior_mean(z, 1, axis=0, prior="normal"))


def call_on_images(x):
    for options in {}, {"method": "sure"}, {"noise": "correlated"}, {"noise": "poisson-gaussian"}, {"wavelet": "db2"}:
        np.asarray(nm.denoise(x, axes=(0, 1), **options))


def call_the_rest(rng):
    for dtype in np.float32, np.float64:
        long = sparse(rng, 700_000).astype(dtype)
        call_on_means(long.reshape(2, -1))
        nm.posterior_mean(rng.standard_cauchy(long.size).astype(dtype), 10 ** rng.uniform(-3, 3, long.size))
        some = long[:3000]
        covariates = {f"x{number}": rng.random(3000) for number in range(5)} | {"site": rng.choice(list("abc"), 3000)}
        for options in {"covariates": covariates}, {"df": 4}, {"df": rng.integers(2, 9, 3000)}:
            posterior = nm.empirical_bayes(some + 5 * covariates["x0"].astype(dtype), 1 + abs(some[::-1]), **options)
            np.asarray([posterior.mean(), posterior.svalue(), *posterior.interval(), posterior.cdf(0)])
        for sigma in 1, 1 + abs(long):
            nm.sure_curve(long, sigma)
            nm.soft_sure(long, 1, sigma)
            nm.hard_threshold(long * 1j, sigma, out=np.empty(long.size, complex))
        for shape in (5000,), (200, 300), (30, 30, 30):
            counts = rng.poisson(50 + 40 * np.sin(np.indices(shape)[-1] / 20)).astype(dtype)
            blurred = ndimage.gaussian_filter(counts, 1)
            nm.denoise(np.where(counts > 99, np.nan, counts))
            nm.denoise(counts, np.sqrt(counts))
            nm.denoise(blurred, noise_sample=blurred)
            nm.denoise([counts, blurred], channel_axis=0)
            for method in "surelet", "sure", "bayes", "universal":
                nm.fit_denoiser(counts, noise="poisson", method=method)(counts)
        nm.normal(out=np.empty((9, 9), dtype).T, sigma=2, rng=0)
        nm.normal(10**6, dtype=dtype, chunks=10**5, rng=0).compute()

    nm.gaussian_max(1e6, size=2, absolute=True, rng=0)
    for form in {"cov": np.eye(3)}, {"factor": np.ones((9, 2))}, {"autocov": 0.5 ** np.arange(9)}:
        nm.correlated_max(**form, size=3, rng=0)
    estimators = nm.james_stein, nm.sure_shrink, partial(nm.hard_threshold, threshold=1), nm.posterior_mean, np.float32
    for estimator in estimators:
        nm.simulate_risk(estimator, [0, 1, 2, 3], 1, replicates=3, rng=0)
    for noise in {"sigma": [1, 2, 3]}, {"cov": np.eye(3)}, {"sigma": 1, "noise": lambda rng, n: rng.laplace(size=n)}:
        nm.simulate_risk(nm.sure_shrink, lambda rng: rng.random(3), **noise, replicates=3, rng=0)
    nm.simulate_risk(
        nm.james_stein, lambda rng, replicates: rng.random((replicates, 4)), 1, replicates=3, start=5, rng=0
    )
    nm.sure(nm.james_stein, sparse(rng, 9), 1)
    nm.minimax_threshold(100, 1)
    for shrink in "monotone", "soft", "james_stein":
        nm.basis_regression(rng.random(99), rng.random(99), shrink=shrink).interval(0.5)


def variants():
    return {(kernel.py_func.__qualname__, str(types)) for kernel in KERNELS for types in kernel.signatures}


def print_variants_that_were_not_rehearsed():
    for part in PARTS:
        part()
    rehearsed = variants()
    rng = np.random.default_rng(0)
    for form in FORMS.values():
        call_on_means(form(sparse(rng, 4, 5, 6)))
        call_on_posteriors(form(sparse(rng, 4, 2, 2)))
        call_on_images(form(sparse(rng, 20, 20, 2)))
    call_the_rest(rng)
    print(sorted(variants() - rehearsed), sum(kernel.stats.cache_misses.total() for kernel in KERNELS))


def test_no_call_compiles_afterwards():
    """The cache may be full already, so this also checks that each variant in use is one that the command makes."""
    command = [sys.executable, "-m", "fastnmm", "compile", "--json"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["kernels"] > len(KERNELS) / 2
    code = f"import {__name__} as test; test.print_variants_that_were_not_rehearsed()"
    assert output_of(python(code)) == "[] 0"


def test_a_cache_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    code = """
        import fastnmm as nm
        from fastnmm._cli.commands.compile import warm_up
        try:
            warm_up(lambda: nm.soft_threshold([1.0], 1))
        except OSError as error:
            print(error)
    """
    assert "could not be saved" in output_of(python(code, NUMBA_CACHE_DIR=str(tmp_path / "file")))
