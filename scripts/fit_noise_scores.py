"""Fit the weights of the noise scores, or judge them on the data that was held out.

    python -m scripts.fit_noise_scores fit FOLDER      rewrites fastnmm/_denoise/noise/weights.py, in ten minutes
    python -m scripts.fit_noise_scores judge FOLDER    prints the table in docs/noise.md

Each case is denoised with several shares forced in place of a score's. The weights then maximise the mean gain in dB,
read off those trials, with harm counted several times. A new kind of failure joins `noise_corpus.py`.
"""

import argparse
import collections
import functools
import multiprocessing
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy import optimize, special

import fastnmm as nm
from fastnmm._denoise.noise import weights, white
from fastnmm._kernels.cpu.wavelet.noise import MARGIN, Score, ramp
from scripts.noise_corpus import Case, corpus
from tests.denoise.noise.simulated import HARM, gain

SHARES = np.array([0, 0.12, 0.35, 0.65, 1])
# The model under which each score is tried, in the order of the fits. Each fit uses the latest weights of the others.
MODELS = {"floor": "gaussian", "line": "auto", "spectrum": "auto"}
CAUTION = {"floor": 20, "line": 6, "spectrum": 15}  # a decibel of harm counts this much more than one of gain
# Short lines look like noise by chance, and a mistake there costs tens of decibels. So their floor has more caution,
# a change of emphasis that balances it, and no margin, which keeps harmful cases well clear of the score's threshold.
FOR_FLOORS_OF_LINES = 1000, {"noise alone": 300, "patterns": 12}, 0
RIDGE = 1e-4  # the penalty on the weights of standardised features, without which a score gives only 0 or 1
LEAST_SPREAD = 0.2  # in standardising, or a feature that the corpus hardly varies could get any weight
WORST_COSTS = 40, 100, 300  # dB: the most that one case counts for, in each of the convex fits that give a start

# Features that can only speak for noise, or only against it. Known signs keep a score sane beyond the corpus.
SIGNS = {
    "floor": {
        "skewness, if quiet": -1,
        "low, if near": -1,
        "middle": -1,
        "last step": -1,
        "periodogram": -1,
        "neighbours": -1,
        "walk": -1,
        "steps of a walk": -1,
        "predictable": -1,
        "gaps": -1,
    },
    "line": {
        "roughness": -1,
        "significance": 1,
        "range": 1,
        "error": -1,
        "photons": 1,
        "shading": 1,
        "shading, in errors": 1,
    },
    "spectrum": {"first rise": -1, "skewness": -1, "direction": -1, "spread": -1, "swing": 1, "error": -1, "gaps": -1},
}
BOUNDS = {-1: (None, 0), 0: (None, None), 1: (0, None)}

# A kind of data counts as the root of its number of cases, times this.
EMPHASIS = {
    "patterns": 3,
    "textures": 2,
    "spikes": 4,
    "short lines": 30,
    "soft scenes, blurred noise": 4,
    "scenes, white noise": 14,
    "scenes, blurred noise": 12,
    "scenes, mildly filtered noise": 3,
    "scenes, loud blurred noise": 3,
    "tinted scenes": 3,
    "cameras": 3,
    "microscopes": 4,
    "noise alone": 5,
    "photographs": 12,
    "whole scenes, blurred noise": 12,
    "scans, blurred noise": 3,
    "frames, amplified photons": 2,
}


class Trial(NamedTuple):
    kind: str
    features: dict[str, float]
    gains: list[float]  # at each of the SHARES


def gain_of(case: Case, noise: str = "auto") -> float:
    estimate = nm.denoise(case.noisy.astype(np.float32), channel_axis=case.channel_axis, noise=noise, workers=1)
    return float(gain(case.noisy, estimate, case.truth))


def try_shares(case: Case, name: str) -> Trial | None:
    """Return the case's gains, or None if the score has no say in it."""
    blank_score, scores, gains = white.blank_score, [], []

    def forced(which: str, ndim: int, rows: int) -> Score:
        score = blank_score(which, ndim, rows)
        if which == name:
            score.weights[:] = 0
            score.weights[-1] = special.logit(MARGIN + SHARES[len(gains)] * (1 - 2 * MARGIN) - 1e-9)
            scores.append(score)
        return score

    with mock.patch.object(white, "blank_score", forced):
        while len(gains) < SHARES.size:
            gains.append(gain_of(case, MODELS[name]))
            if not scores or not np.isfinite([*scores[-1].features.ravel(), *gains]).all():
                return None
    features = scores[-1].features.mean(axis=0).tolist()
    return Trial(case.kind, dict(zip(weights.WEIGHTS[name], features, strict=False)), gains)


def best_weights(trials: list[Trial], name: str, ndim: int = 2) -> dict[str, float]:
    caution, changes, margin = FOR_FLOORS_OF_LINES if (name, ndim) == ("floor", 1) else (CAUTION[name], {}, MARGIN)
    counts = collections.Counter(trial.kind for trial in trials)
    emphasis = np.array([(EMPHASIS | changes).get(trial.kind, 1) / counts[trial.kind] ** 0.5 for trial in trials])
    emphasis /= emphasis.sum()
    gains = np.array([trial.gains for trial in trials])
    worth = emphasis[:, None] * (gains + caution * np.minimum(gains - np.minimum(gains[:, :1], 0), 0))
    features = np.array([list(trial.features.values()) for trial in trials])
    centre, spread = features.mean(axis=0), np.maximum(features.std(axis=0), LEAST_SPREAD)
    design = np.column_stack([(features - centre) / spread, np.ones(len(trials))])
    names = [*trials[0].features, "constant"]
    bounds = [BOUNDS[SIGNS[name].get(feature, 0)] for feature in names]

    def as_classes(worst_cost: float, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Return a convex stand-in for the loss, and its slopes. Started from nothing, the true one removes nothing."""
        missed = worth.max(axis=1) - worth[:, 0]
        risked = np.minimum(worth.max(axis=1) - worth[:, -1], worst_cost * emphasis)
        loss = missed @ np.logaddexp(0, -scores) + risked @ np.logaddexp(0, scores)
        return loss, risked * special.expit(scores) - missed * special.expit(-scores)

    def as_decibels(scores: np.ndarray) -> tuple[float, np.ndarray]:
        chance = special.expit(scores)
        shares = ramp(chance, margin, 1 - margin)
        cases, step = np.arange(len(trials)), np.clip(np.searchsorted(SHARES, shares) - 1, 0, SHARES.size - 2)
        slopes = (np.diff(worth) / np.diff(SHARES))[cases, step]
        return -np.sum(worth[cases, step] + slopes * (shares - SHARES[step])), -slopes * chance * (1 - chance) * (
            abs(chance - 0.5) < 0.5 - MARGIN
        ) / (1 - 2 * MARGIN)

    def with_ridge(found: np.ndarray, loss) -> tuple[float, np.ndarray]:
        value, slopes = loss(design @ found)
        penalised = np.append(found[:-1], 0)
        return value + RIDGE * penalised @ penalised, design.T @ slopes + 2 * RIDGE * penalised

    def minimised(loss, start: np.ndarray) -> optimize.OptimizeResult:
        return optimize.minimize(with_ridge, start, (loss,), "L-BFGS-B", jac=True, bounds=bounds)

    starts = [minimised(functools.partial(as_classes, cost), np.zeros(design.shape[1])).x for cost in WORST_COSTS]
    found = min((minimised(as_decibels, start) for start in starts), key=lambda result: result.fun).x
    slopes = found[:-1] / spread
    return dict(zip(names, [*slopes, found[-1] - slopes @ centre], strict=True))


def save(name: str, by_dimension: list[dict[str, float]]) -> None:
    rows = {feature: tuple(round(float(own[feature]), 2) for own in by_dimension) for feature in by_dimension[0]}
    weights.WEIGHTS[name] = rows
    lines = [f'"""{weights.__doc__}"""', "", "WEIGHTS: dict[str, dict[str, tuple[float, ...]]] = {"]
    for score_name, table in weights.WEIGHTS.items():
        lines += [f'    "{score_name}": {{', *(f'        "{key}": {row},' for key, row in table.items()), "    },"]
    Path(weights.__file__).write_text("\n".join([*lines, "}", ""]))


def in_parallel(function: Callable, cases: Iterable[Case]) -> list:
    """Return a function of each case. The processes are new, so that they have the latest weights."""
    with multiprocessing.Pool(initializer=warnings.simplefilter, initargs=("ignore", UserWarning)) as pool:
        return list(pool.imap(function, cases, chunksize=8))


def fit(folder: Path) -> None:
    for name in MODELS:
        by_dimension = []
        for ndim in (2, 3) if name == "spectrum" else (1, 2, 3):  # along one axis, a plateau takes its place
            cases = (case for case in corpus(folder, ndim, held_out=False) if name != "floor" or case.is_white)
            trials = list(filter(None, in_parallel(functools.partial(try_shares, name=name), cases)))
            by_dimension.append(best_weights(trials, name, ndim))
        save(name, by_dimension)


def judge(folder: Path) -> None:
    print("| axes | data | cases | mean | harmed | worst |\n| --- | --- | --- | --- | --- | --- |")
    for ndim in 1, 2, 3:
        by_kind = collections.defaultdict(list)
        for case in corpus(folder, ndim, held_out=True):
            by_kind[case.kind].append(gain_of(case))
        for kind, gains in by_kind.items():
            harmed = sum(own < -HARM for own in gains)
            print(f"| {ndim} | {kind} | {len(gains)} | {np.mean(gains):.1f} | {harmed} | {min(gains):.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["fit", "judge"])
    parser.add_argument("folder", type=Path, help="with scenes/, microscopy/ and photos/, as docs/noise.md says")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # that nothing was removed
    {"fit": fit, "judge": judge}[arguments.task](arguments.folder)
