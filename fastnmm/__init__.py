"""Fast, exact estimation in the normal means model."""

from .draws import normal
from .maxima import gaussian_max, max_bound
from .threshold import *
from .wavelet.denoiser import Denoiser, denoise, fit_denoiser
