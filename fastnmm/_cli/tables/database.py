"""A DuckDB connection that downloads nothing, and spills to a scratch folder past a fixed amount of memory."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastnmm._cli.errors import require

Database = Any  # a duckdb.DuckDBPyConnection

MEMORY_LIMIT = "768MB"
# Each thread holds buffers within that limit, and rows are read in order by one thread anyway.
MOST_THREADS = 4


@contextlib.contextmanager
def connect(scratch: Path, workers: int | None) -> Iterator[Database]:
    duckdb = require("duckdb", "tables", "reading a table")
    threads = workers if workers is not None and workers > 0 else os.cpu_count() or 1
    settings = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "memory_limit": MEMORY_LIMIT,
        "temp_directory": str(scratch / "spill"),
        "threads": min(threads, MOST_THREADS),
    }
    try:
        with duckdb.connect(config=settings) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.Error as error:  # a full disk, or a damaged page of Parquet
        raise OSError(str(error)) from error


def literal(text: str) -> str:
    """SQL for a string."""
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    """SQL for a column's name."""
    return '"' + name.replace('"', '""') + '"'
