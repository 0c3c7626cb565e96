"""Wavelet denoising of signals, images and volumes.

There are two seams. A *noise model* (`noise/`) fits itself on sample tiles, and says how noisy each coefficient is. A
*method* (`methods/`) has a halo, a fit with a record of its own, and an apply. Adding either is one module, and one
line in the `table.py` of its folder.
"""

from fastnmm._denoise.denoiser import Denoiser, denoise, fit_denoiser
from fastnmm._denoise.noise.report import FittedNoise

__all__ = ["Denoiser", "FittedNoise", "denoise", "fit_denoiser"]
