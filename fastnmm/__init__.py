"""Fast, exact estimation in the normal means model."""

from . import jit
from .draws import normal
from .experiments import experiment_means, smoother_sigma
from .maxima import correlated_max, gaussian_max, max_bound, max_distribution
from .regression import basis_regression
from .shrinkage import james_stein, james_stein_risk, james_stein_sure, linear_risk, linear_sure, oracle_factor
from .simulation import simulate_risk
from .stein import sure
from .threshold import (
    estimate_sigma,
    fdr_threshold,
    hard_risk,
    hard_threshold,
    minimax_threshold,
    soft_risk,
    soft_sure,
    soft_threshold,
    sure_curve,
    sure_shrink,
    sure_threshold,
    universal_threshold,
)
from .wavelet.denoiser import Denoiser, denoise, fit_denoiser

__all__ = [
    "Denoiser",
    "basis_regression",
    "correlated_max",
    "denoise",
    "estimate_sigma",
    "experiment_means",
    "fdr_threshold",
    "fit_denoiser",
    "gaussian_max",
    "hard_risk",
    "hard_threshold",
    "james_stein",
    "james_stein_risk",
    "james_stein_sure",
    "jit",
    "linear_risk",
    "linear_sure",
    "max_bound",
    "max_distribution",
    "minimax_threshold",
    "normal",
    "oracle_factor",
    "simulate_risk",
    "smoother_sigma",
    "soft_risk",
    "soft_sure",
    "soft_threshold",
    "sure",
    "sure_curve",
    "sure_shrink",
    "sure_threshold",
    "universal_threshold",
]
