"""The fit of a score's weights, on trials whose best answer is known."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import special

from fastnmm._denoise.noise.score import MARGIN
from fastnmm._kernels.cpu.wavelet.views import ramp
from scripts.fit_noise_scores import SHARES, Trial, best_weights


def test_the_fit_parts_noise_from_texture_and_keeps_the_known_signs(rng):
    is_noise = rng.random(400) < 0.5
    fall = np.where(is_noise, 2, 0) + rng.uniform(0, 1, 400)
    skewness = is_noise + 0.1 * rng.random(400)  # it would part them too, but only with a sign that is not allowed
    trials = [
        Trial("scenes", {"fall": own_fall, "skewness": own_skewness}, list(SHARES * (5 if own else -5)))
        for own, own_fall, own_skewness in zip(is_noise, fall, skewness, strict=True)
    ]
    weights = best_weights(trials, "spectrum")
    scores = weights["fall"] * fall + weights["constant"]
    assert weights["skewness"] == 0
    shares = ramp(special.expit(scores), MARGIN, 1 - MARGIN)
    assert_allclose(shares, is_noise, atol=1e-3)
