"""Thresholding, Stein's unbiased risk estimate for it, and the rules that choose a threshold."""

from fastnmm._means.threshold.rules import NORMAL_QUARTILE, universal_threshold
from fastnmm._means.threshold.sure import soft_sure, sure_threshold

__all__ = ["NORMAL_QUARTILE", "soft_sure", "sure_threshold", "universal_threshold"]  # which the denoiser uses
