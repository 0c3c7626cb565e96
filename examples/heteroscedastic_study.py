"""The six designs of Xie, Kou and Brown (2012), "SURE estimates for a heteroscedastic hierarchical model".

Each of 100 means is observed with its own variance A, and in the last four designs the mean depends on A. The study is
saved in parts, so a run that is stopped resumes where it was, and a larger REPLICATES extends it. If you change a
design or an estimator, use a new folder: `python heteroscedastic_study.py FOLDER`.
"""

import sys
from pathlib import Path

import numpy as np

import fastnmm as nm

N = 100
REPLICATES = 1000
PART = 250
SEED = 2012  # every part must have the same one


def uniform_variances(rng, replicates):
    return np.sqrt(rng.uniform(0.1, 1, (replicates, N)))


def inverse_chi_square_variances(rng, replicates):
    return np.sqrt(1 / rng.chisquare(10, (replicates, N)))


def two_variances(rng, replicates):
    return np.sqrt(rng.choice([0.1, 0.5], (replicates, N)))


def normal_means(rng, replicates):
    return rng.normal(size=(replicates, N))


def uniform_means(rng, replicates):
    return rng.uniform(size=(replicates, N))


def means_equal_to_variances(rng, sigma, replicates):
    return sigma**2


def two_groups(rng, sigma, replicates):
    return rng.normal(np.where(sigma**2 < 0.3, 2, 0), sigma)


def uniform_noise(rng, shape, replicates):
    return rng.uniform(-np.sqrt(3), np.sqrt(3), (replicates, *shape))


DESIGNS = {
    "normal means": {"mu": normal_means, "sigma": uniform_variances},
    "uniform means": {"mu": uniform_means, "sigma": uniform_variances},
    "mean = A": {"mu": means_equal_to_variances, "sigma": uniform_variances},
    "mean = A, skewed A": {"mu": means_equal_to_variances, "sigma": inverse_chi_square_variances},
    "two groups": {"mu": two_groups, "sigma": two_variances},
    "mean = A, uniform noise": {"mu": means_equal_to_variances, "sigma": uniform_variances, "noise": uniform_noise},
}


def toward_grand_mean(z, sigma, axis):
    """Shrink each value toward the grand mean by the share A / (A + λ), with the λ on a grid that minimises SURE."""
    variances = sigma**2
    residuals = z - z.mean(axis, keepdims=True)
    best, least_sure = z, np.inf
    for prior_variance in [0, *np.geomspace(0.003, 10, 50)]:
        shares = variances / (variances + prior_variance)
        terms = (shares * residuals) ** 2 + variances * (1 - 2 * shares * (1 - 1 / z.shape[axis]))
        sure = terms.sum(axis, keepdims=True)
        best = np.where(sure < least_sure, z - shares * residuals, best)
        least_sure = np.minimum(sure, least_sure)
    return best


ESTIMATORS = {"raw": lambda z, axis: z, "SURE": toward_grand_mean, "posterior_mean": nm.posterior_mean}


def losses_of_part(folder, design, start):
    """Return a row of losses for each estimator, from the part's file if an earlier run has saved it."""
    path = folder / f"{design}, {start} to {start + PART}.npy"
    if not path.exists():
        result = nm.simulate_risk(ESTIMATORS, **DESIGNS[design], replicates=PART, start=start, rng=SEED)
        draft = path.with_suffix(".draft.npy")  # so that a run that is stopped here leaves no half of a part
        np.save(draft, list(result.losses.values()))
        draft.replace(path)
    return np.load(path)


def main(folder):
    folder.mkdir(exist_ok=True)
    print(f"{'error for each mean':24}", *(f"{name:>15}" for name in ESTIMATORS))
    for design in DESIGNS:
        losses = np.hstack([losses_of_part(folder, design, start) for start in range(0, REPLICATES, PART)]) / N
        stderrs = losses.std(axis=1, ddof=1) / np.sqrt(losses.shape[1])
        print(
            f"{design:24}", *(f"{risk:7.3f} ± {se:.3f}" for risk, se in zip(losses.mean(axis=1), stderrs, strict=True))
        )


main(Path(sys.argv[1] if len(sys.argv) > 1 else "heteroscedastic_study"))
