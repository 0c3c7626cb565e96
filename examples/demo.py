"""The main jobs, on the photograph that PyWavelets ships and on a billion normals."""

import sys
import time
from pathlib import Path

import numpy as np
import pywt
from matplotlib.figure import Figure

import fastnmm as nm
from fastnmm import plot

SIGMA = 25.0


def timed(call):
    """The result and the time of a second call: the first may have to compile."""
    call()
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def coefficients(image):
    return pywt.ravel_coeffs(pywt.wavedec2(image, "sym8", "periodization", level=4))[0]


def report(name, sure, error, seconds):
    print(f"  {name}: SURE {sure:.1f}, true error {error:.1f}, {noisy.size / seconds / 1e6:.0f} million/s")


photograph = pywt.data.camera().astype(float)
noisy = photograph + nm.normal(photograph.shape, sigma=SIGMA, rng=0)
print(f"A 512×512 photograph with noise {SIGMA:g}, a squared error of {np.mean((noisy - photograph) ** 2):.1f} a pixel")

z = coefficients(noisy)
threshold, sure = nm.sure_threshold(z, SIGMA)
shrunk, seconds = timed(lambda: nm.sure_shrink(z, SIGMA))
error = np.mean((shrunk - coefficients(photograph)) ** 2)
report(f"sure_shrink of its wavelet coefficients, at {threshold:.1f}", sure / z.size, error, seconds)

estimate, seconds = timed(lambda: nm.denoise(noisy, SIGMA))
report("denoise", nm.fit_denoiser(noisy, SIGMA).mse, np.mean((estimate - photograph) ** 2), seconds)

picture = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo.png")
picture.parent.mkdir(exist_ok=True)
figure = Figure(figsize=(12, 4.2), layout="constrained")
plot.denoised(noisy, estimate, ax=figure.subplots())
figure.savefig(picture, dpi=110)
print(f"  before and after: {picture}")

peak, seconds = timed(lambda: nm.gaussian_max(1e9, rng=0))
bound = nm.max_bound(1e9)
print(f"The maximum of 10⁹ normals: {peak:.4f}, against σ√(2 log n) = {bound:.4f}, {1 / seconds:.1f} billion/s")
