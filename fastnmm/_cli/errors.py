"""Errors and warnings that name the file and the cause, in one line."""

import contextlib
import importlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

# What bad input or a lack of resources raises. Anything else is a fault of ours, and keeps its traceback.
EXPECTED = ValueError, TypeError, OSError, ImportError, MemoryError

# A header of a few bytes can claim any size, so each is checked before reading.
MOST_IN_MEMORY = 500_000_000  # samples, which take about 4 GB with their estimate
MOST_FOR_A_BYTE = 100  # samples, in a file larger than that. Noisy data never compresses so well.


class Unsupported(ValueError):
    """An undamaged file holds something that we cannot work on, or cannot write."""


def one_line(error: BaseException | str) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def require(module: str, extra: str, purpose: str) -> Any:
    """Return an optional package, or raise an error that says which extra has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}: install fastnmm with its '{extra}' extra") from error


def check_size(owner: Path | str, count: int, unit: str, advice: str, limit: int | None = None) -> None:
    """Refuse more than the limit, which by default is what we hold in memory."""
    limit = limit or MOST_IN_MEMORY
    if count > limit:
        raise Unsupported(f"{owner} has {count:,} {unit}, and the limit is {limit:,}; {advice}")


def check_read_whole(path: Path, samples: int) -> None:
    size = path.stat().st_size
    if samples > max(MOST_IN_MEMORY, MOST_FOR_A_BYTE * size):
        raise Unsupported(
            f"{path} claims {samples:,} samples in {size:,} bytes; the limit for a file that is read whole is "
            f"{MOST_IN_MEMORY:,}, or {MOST_FOR_A_BYTE} for each byte. If it is not damaged, save it as Zarr"
        )


@contextlib.contextmanager
def decoding(path: Path, kind: str, part: str = "") -> Iterator[None]:
    """Turn whatever a decoder raises into an error that names the file."""
    path.stat()  # a missing file is not a damaged one
    try:
        yield
    except (Unsupported, ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(
            f"cannot read {part}{path} as {kind} ({error}); if it is truncated or damaged, copy or save it again"
        ) from error


@contextlib.contextmanager
def heeding_log(library: str, *, fatal: str, harmless: str) -> Iterator[None]:
    """Turn what a decoder logs into an error if it matches `fatal`, and otherwise a warning unless it is `harmless`.

    Decoders log that data is missing, and go on with what they have.
    """
    records: list[logging.LogRecord] = []
    hold_back: Any = records.append  # a filter that returns None passes nothing on
    logging.getLogger(library).addFilter(hold_back)
    try:
        yield
    finally:
        logging.getLogger(library).removeFilter(hold_back)
    for message in map(logging.LogRecord.getMessage, records):
        if re.search(fatal, message):
            raise ValueError(message)
        if not re.search(harmless, message):
            warnings.warn(message, stacklevel=1)


@contextlib.contextmanager
def printing_warnings(prefix: str = "") -> Iterator[None]:
    """Print each distinct warning of a block in one line, when the block has succeeded."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        yield
    for message in dict.fromkeys(one_line(warning.message) for warning in caught):
        tqdm.write(f"fastnmm: {prefix}warning: {message}", sys.stderr)
