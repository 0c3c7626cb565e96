"""xarray and pandas in and out: names become axis numbers, arguments are aligned, and results get their labels back.

A public function is written for plain arrays, and decorated with `labelled`.
"""

from fastnmm._inputs.labels.decorators import labelled, labelled_like_fit
from fastnmm._inputs.labels.libraries import Labels, labels_of
from fastnmm._inputs.labels.matching import elementwise, estimators, in_order, pairwise, sample, unmatched

__all__ = [
    "Labels",
    "elementwise",
    "estimators",
    "in_order",
    "labelled",
    "labelled_like_fit",
    "labels_of",
    "pairwise",
    "sample",
    "unmatched",
]
