"""Tasks on a Dask cluster."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fastnmm._engine import pool


def _run_serially(task: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with pool.serial():
        return [task(item) for item in items]


def run_on_cluster(
    task: Callable[[Any], Any], items: Sequence[Any], consume: Callable[[Any, Any], Any], client: Any
) -> None:
    """`pool.run` on a `distributed.Client`. Items go out in batches: several a thread, of about a second at most."""
    if not (hasattr(client, "nthreads") and hasattr(client, "map")):
        raise TypeError(f"client must be a distributed.Client, not {type(client).__name__}")
    size = min(max(len(items) // (8 * max(sum(client.nthreads().values()), 1)), 1), 64)
    batches = [items[at : at + size] for at in range(0, len(items), size)]
    futures = [client.submit(functools.partial(_run_serially, task, batch), pure=False) for batch in batches]
    try:
        for batch, future in zip(batches, futures, strict=True):
            for item, result in zip(batch, future.result(), strict=True):
                consume(item, result)
    finally:
        client.cancel(futures)
