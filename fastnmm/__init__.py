"""Fast, exact estimation in the normal means model."""

from fastnmm import jit
from fastnmm._denoise import Denoiser, FittedNoise, denoise, fit_denoiser
from fastnmm._means.bayes.calls import empirical_bayes, posterior_mean
from fastnmm._means.bayes.posterior import Posterior
from fastnmm._means.bayes.prior import Prior
from fastnmm._means.experiments import ExperimentMeans, experiment_means, smoother_sigma
from fastnmm._means.regression.fit import RegressionFit, basis_regression
from fastnmm._means.shrinkage import (
    OracleFactor,
    james_stein,
    james_stein_risk,
    james_stein_sure,
    linear_risk,
    linear_sure,
    oracle_factor,
)
from fastnmm._means.stein import SureEstimate, sure
from fastnmm._means.threshold import (
    SureCurve,
    SureThreshold,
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
from fastnmm._random.correlated import correlated_max
from fastnmm._random.maxima import MaxDistribution, gaussian_max, max_bound, max_distribution
from fastnmm._random.simulation import SimulatedRisk, simulate_risk
from fastnmm._random.streams import normal

__version__ = "0.4.0"

__all__ = [
    "Denoiser",
    "ExperimentMeans",
    "FittedNoise",
    "MaxDistribution",
    "OracleFactor",
    "Posterior",
    "Prior",
    "RegressionFit",
    "SimulatedRisk",
    "SureCurve",
    "SureEstimate",
    "SureThreshold",
    "basis_regression",
    "correlated_max",
    "denoise",
    "empirical_bayes",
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
    "posterior_mean",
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
