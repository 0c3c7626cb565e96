"""Thresholding, Stein's unbiased risk estimate for it, and the rules that choose a threshold."""

from fastnmm._means.threshold.estimates import hard_threshold, soft_threshold, sure_shrink
from fastnmm._means.threshold.risks import hard_risk, minimax_threshold, soft_risk
from fastnmm._means.threshold.rules import NORMAL_QUARTILE, estimate_sigma, fdr_threshold, universal_threshold
from fastnmm._means.threshold.sure import SureCurve, SureThreshold, soft_sure, sure_curve, sure_threshold

__all__ = [
    "NORMAL_QUARTILE",
    "SureCurve",
    "SureThreshold",
    "estimate_sigma",
    "fdr_threshold",
    "hard_risk",
    "hard_threshold",
    "minimax_threshold",
    "soft_risk",
    "soft_sure",
    "soft_threshold",
    "sure_curve",
    "sure_shrink",
    "sure_threshold",
    "universal_threshold",
]
