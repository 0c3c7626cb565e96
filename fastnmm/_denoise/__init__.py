"""Denoising signals, images and volumes.

A *noise model* (`noise/`) fits itself on sample tiles, and says how noisy each coefficient is. A *method* (`methods/`)
is fitted on the same tiles, and then applied to all. Adding either is one class, and one line in a table: `MODELS` in
`noise/table.py`, or `METHODS` in `arguments.py`. `pipeline.py` has the steps of a call.
"""

from fastnmm._denoise.denoiser import Denoiser, denoise, fit_denoiser
from fastnmm._denoise.noise.report import FittedNoise

__all__ = ["Denoiser", "FittedNoise", "denoise", "fit_denoiser"]
