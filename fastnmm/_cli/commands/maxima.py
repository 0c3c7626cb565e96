"""Draw the maximum of N standard normals."""

import argparse

from fastnmm import gaussian_max, max_bound, max_distribution
from fastnmm._cli.report import Report
from fastnmm._inputs import checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("n", type=float, metavar="N", help="how many normals, such as 1e9")
    parser.add_argument("--size", type=float, default=1, metavar="R", help="how many maxima (default: 1)")
    parser.add_argument("--seed", type=int, metavar="S", help="makes the draws repeatable")
    parser.add_argument("--absolute", action="store_true", help="take the maximum of their magnitudes")
    parser.add_argument("--device", metavar="D", help="cpu, cuda, or a numbered GPU such as cuda:1 (default: cpu)")


def run(options: argparse.Namespace) -> Report:
    n = checks.count(options.n, "N", 1)
    size = checks.count(options.size, "--size", 1)
    seed = None if options.seed is None else checks.count(options.seed, "--seed")
    draws = gaussian_max(
        n,
        size=size,
        absolute=options.absolute,
        rng=seed,
        workers=options.workers,
        progress=options.progress,
        device=options.device,
    )
    exact_mean = max_distribution(n, absolute=options.absolute).mean()
    return {"maxima": draws, "mean": exact_mean, "bound": max_bound(n, absolute=options.absolute)}
