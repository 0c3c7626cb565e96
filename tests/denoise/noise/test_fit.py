"""The fit of a score's weights, on trials whose best answer is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from fastnmm._kernels.cpu.wavelet.noise import MARGIN, ramp
from scripts.fit_noise_scores import SHARES, Trial, best_weights, try_shares
from scripts.noise_corpus import Case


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


@pytest.mark.filterwarnings("ignore:nothing was removed")
def test_a_trial_forces_each_share(rng):
    truth = np.zeros(100)  # so few samples show no floor but through the score
    trial = try_shares(Case("noise alone", rng.standard_normal(100), truth), "floor")
    assert trial.gains[0] == pytest.approx(0, abs=1e-3)
    assert np.all(np.diff(trial.gains) > 0)
    assert trial.features["error"] > 0
