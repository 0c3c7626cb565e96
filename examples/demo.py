"""The main jobs, on the photograph that PyWavelets ships and on a billion normals."""

import sys
import time
from pathlib import Path

import numpy as np
import pywt
from matplotlib.figure import Figure
from scipy import ndimage

import fastnmm as nm
from fastnmm import plot

SIGMA = 25.0
PHOTONS = 25  # in a white pixel of the simulated camera
READ_NOISE = 1.0  # in photons
DEMOSAICING = 0.8  # how far it spreads the noise, in pixels


def timed(call):
    """Return the result and the time of a second call: the first may have to compile."""
    call()
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def coefficients(image):
    return pywt.ravel_coeffs(pywt.wavedec2(image, "sym8", "periodization", level=4))[0]


def error_of(estimate, truth):
    return np.mean((estimate - truth) ** 2)


def report(name, sure, error, seconds):
    print(f"  {name}: SURE {sure:.1f}, true error {error:.1f}, {noisy.size / seconds / 1e6:.0f} million/s")


def in_dim_light(image):
    """Return the image with noise like a camera's: it grows with brightness, and neighbours share it."""
    rng = np.random.default_rng(0)
    light = image * PHOTONS / 255
    noise = rng.poisson(light) - light + READ_NOISE * rng.standard_normal(image.shape)
    return image + ndimage.gaussian_filter(noise, DEMOSAICING) * 255 / PHOTONS


photograph = pywt.data.camera().astype(float)
noisy = photograph + nm.normal(photograph.shape, sigma=SIGMA, rng=0)
print(f"A 512×512 photograph with noise {SIGMA:g}, a squared error of {error_of(noisy, photograph):.1f} a pixel")

z = coefficients(noisy)
threshold, sure = nm.sure_threshold(z, SIGMA)
shrunk, seconds = timed(lambda: nm.sure_shrink(z, SIGMA))
error = error_of(shrunk, coefficients(photograph))
report(f"sure_shrink of its wavelet coefficients, at {threshold:.1f}", sure / z.size, error, seconds)

estimate, seconds = timed(lambda: nm.denoise(noisy, SIGMA))
report("denoise", nm.fit_denoiser(noisy, SIGMA).mse, error_of(estimate, photograph), seconds)

shot = in_dim_light(photograph)
denoiser = nm.fit_denoiser(shot)
estimate = denoiser(shot)
picture = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo.png")
picture.parent.mkdir(exist_ok=True)
figure = Figure(figsize=(12, 4.2), layout="constrained")
plot.denoised(shot, estimate, ax=figure.subplots())
figure.savefig(picture, dpi=110)
errors = f"error {error_of(shot, photograph):.1f} before and {error_of(estimate, photograph):.1f} after"
print(f"With a camera's noise instead, it finds {denoiser.noise}: {errors}, in {picture}")

peak, seconds = timed(lambda: nm.gaussian_max(1e9, rng=0))
bound = nm.max_bound(1e9)
print(f"The maximum of 10⁹ normals: {peak:.4f}, against σ√(2 log n) = {bound:.4f}, {1 / seconds:.1f} billion/s")
