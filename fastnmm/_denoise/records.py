"""Joining and picking from records of fits.

A record is a frozen dataclass. Each field is an array whose first axis is the signal, another record, or None, which
stands for zeros.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np

from fastnmm._engine.blocks import Array

Record = TypeVar("Record")


def _joined(parts: Sequence[Any], counts: Sequence[int]) -> Any:
    example = next((part for part in parts if part is not None), None)
    if example is None:
        return None
    if isinstance(example, np.ndarray):
        return np.concatenate(
            [
                np.zeros((count, *example.shape[1:]), example.dtype) if part is None else part
                for part, count in zip(parts, counts, strict=True)
            ]
        )
    names = [field.name for field in dataclasses.fields(example)]
    return type(example)(**{name: _joined([getattr(part, name, None) for part in parts], counts) for name in names})


def joined(records: Sequence[Record], counts: Sequence[int]) -> Record:
    """One record for the signals of all, which have so many each."""
    return records[0] if len(records) == 1 else cast(Record, _joined(records, counts))


def _indexed(record: Any, index: tuple[Any, ...]) -> Any:
    if record is None:
        return None
    if isinstance(record, np.ndarray):
        return record[index[: record.ndim]]
    fields = {field.name: _indexed(getattr(record, field.name), index) for field in dataclasses.fields(record)}
    return type(record)(**fields)


def picked(record: Record, signals: Array) -> Record:
    """The record of some numbered signals."""
    return cast(Record, _indexed(record, (signals,)))


def of_channel(record: Record, signal: int, channel: int) -> Record:
    """The record of one channel, as if it were a signal of its own. Any second axis of a field must be the channel."""
    return cast(Record, _indexed(record, (slice(signal, signal + 1), slice(channel, channel + 1))))


def chosen(first_is_better: Array, first: Record, second: Record) -> Record:
    """Each signal's fields from the better of two records."""
    if first_is_better.all():
        return first
    if not first_is_better.any():
        return second
    count = len(first_is_better)
    return picked(joined([first, second], [count, count]), np.arange(count) + count * ~first_is_better)
