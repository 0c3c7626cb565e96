"""Errors that name the file and the cause, in one line."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# What bad input or a lack of resources raises. Anything else is a fault of ours, and keeps its traceback.
EXPECTED = ValueError, TypeError, OSError, ImportError, MemoryError


class Unsupported(ValueError):
    """An undamaged file holds something that we cannot work on, or cannot write."""


class PartlyFailed(Exception):
    """Some of a command's inputs failed, and were reported. It has the figures of the whole run."""

    def __init__(self, figures: dict[str, Any]) -> None:
        self.figures = figures


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional package, or say which extra has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}: install fastnmm with its '{extra}' extra") from error


@contextlib.contextmanager
def decoding(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a decoder raises into an error that names the file."""
    path.stat()  # a missing file is not a damaged one
    try:
        yield
    except (Unsupported, ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(
            f"cannot read {path} as {kind} ({error}); if it is truncated or damaged, copy or save it again"
        ) from error
