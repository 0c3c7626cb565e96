"""A new method or model of noise is one class and one line in a table."""

import dataclasses

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import uniform_filter

import fastnmm as nm
from fastnmm._denoise.arguments import METHODS
from fastnmm._denoise.methods.method import Method
from fastnmm._denoise.noise import table
from fastnmm._denoise.noise.model import Noise, NoiseModel
from fastnmm._engine.tiles import Tiling
from tests.denoise.test_denoise import CAMERA, error, noisy


@dataclasses.dataclass(frozen=True)
class NoFit:
    error: None = None


class BoxBlur(Method):
    takes_local_variance = needs_whole_signal = False
    reach = 0, 1, 1

    def __init__(self, shape, channels, wavelet, levels):
        pass

    def tiling(self, shape, dtype):
        return Tiling(tile=(1, 50, 70), halo=self.reach)

    def fit(self, survey, noise, model):
        return NoFit()

    def apply(self, fit, preparation, shape, piece, out, workers):
        tile = preparation.prepare(piece)
        preparation.put_back(tile.crop(uniform_filter(tile.values, (1, 1, 3, 3))), piece, tile.dead, out)


def test_a_new_method_is_a_line_in_the_table(rng, monkeypatch):
    monkeypatch.setitem(METHODS, "blur", BoxBlur)
    x = noisy(rng, CAMERA, 25)
    estimate = nm.denoise(x, method="blur")
    assert_allclose(estimate, uniform_filter(x, 3), atol=1e-9)
    assert_array_equal(nm.denoise(da.from_array(x, 200), method="blur").compute(), estimate)


class SmearedNoise(Noise):
    """Each sample is the sum of two white ones along the last axis, over √2."""

    def covariances(self, transform):
        covariance = np.zeros((1, len(transform.bands), len(transform.lags(1))))
        for number, band in enumerate(transform.bands):
            filters = transform.filters(band)
            filters[2] = np.convolve(filters[2], [0.5**0.5] * 2)
            for place, lag in enumerate(np.abs(transform.lags(band.level))):
                overlaps = [np.pad(f, (0, m)) @ np.pad(f, (m, 0)) for f, m in zip(filters, lag, strict=True)]
                covariance[0, number, place] = np.prod(overlaps)
        return covariance


@pytest.mark.parametrize(("method", "exact"), [("surelet", True), ("surelet", False), ("sure", True)])
def test_a_new_model_is_a_line_in_the_table(rng, monkeypatch, method, exact):
    def fit(survey):
        noise = SmearedNoise.white(survey, "smeared", 25 / survey.unit)
        return dataclasses.replace(noise, exact=np.array([exact]))

    monkeypatch.setitem(table.MODELS, "smeared", NoiseModel(fit, None))
    white = 25 * rng.standard_normal((512, 513))
    x = CAMERA + (white[:, 1:] + white[:, :-1]) / 2**0.5
    denoiser = nm.fit_denoiser(x, noise="smeared", method=method)
    assert error(denoiser(x), CAMERA) < error(nm.denoise(x, 25, method=method), CAMERA) - 0.5
    assert denoiser.mse == (pytest.approx(np.mean((denoiser(x) - CAMERA) ** 2), rel=0.15) if exact else None)
