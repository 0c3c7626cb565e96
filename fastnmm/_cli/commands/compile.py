"""Compile every kernel now, so that no later call has to: for a container image, or before a cluster starts."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from fastnmm._cli import warm_up
from fastnmm._cli.report import Report
from fastnmm._engine import tasks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> Report:
    # numba compiles on one thread, so the subjects are shared among processes.
    count = min(tasks.thread_count(options.workers), len(warm_up.PARTS))
    files = set()
    with (
        ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as processes,
        tasks.progress_bar(len(warm_up.PARTS), "parts", options.progress) as advance,
    ):
        for saved in processes.map(warm_up.warm_up, warm_up.PARTS):
            files |= saved
            advance(1)
    return {
        "folder": sorted({str(file.parent) for file in files}),
        "kernels": len(files),
        "MB": round(sum(file.stat().st_size for file in files) / 1e6, 1),
    }
