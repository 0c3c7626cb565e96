"""Joining and picking from records of fits.

A record is a frozen dataclass. Each field is an array whose first axis is the signal, another record, or None, which
stands for zeros.
"""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np

from fastnmm._types import Integers, Mask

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
    return type(example)(
        **{name: _joined([getattr(part, name, None) for part in parts], counts) for name in vars(example)}
    )


def joined(records: Sequence[Record], counts: Sequence[int]) -> Record:
    """Return one record for the signals of all, which have so many each."""
    return records[0] if len(records) == 1 else cast(Record, _joined(records, counts))


def _indexed(record: Any, index: tuple[Any, ...]) -> Any:
    if record is None:
        return None
    if isinstance(record, np.ndarray):
        return record[index[: record.ndim]]
    return type(record)(**{name: _indexed(field, index) for name, field in vars(record).items()})


def picked(record: Record, signals: Integers) -> Record:
    """Return the record of some numbered signals."""
    return cast(Record, _indexed(record, (signals,)))


def of_signals(record: Record, count: int, numbers: Integers) -> Record:
    """Return the part of a record of `count` signals that serves some numbered ones. That of one signal serves all."""
    first = int(numbers[0]) % count
    if first + len(numbers) > count or numbers[-1] - numbers[0] >= len(numbers):
        return picked(record, numbers % count)
    return record if len(numbers) == count else cast(Record, _indexed(record, (slice(first, first + len(numbers)),)))


def of_channel(record: Record, signal: int, channel: int) -> Record:
    """Return the record of one channel, as if it were a signal. Any second axis of a field must be the channel."""
    return cast(Record, _indexed(record, (slice(signal, signal + 1), slice(channel, channel + 1))))


def chosen(first_is_better: Mask, first: Record, second: Record) -> Record:
    """Return each signal's fields from the better of two records."""
    if first_is_better.all():
        return first
    if not first_is_better.any():
        return second
    count = len(first_is_better)
    return picked(joined([first, second], [count, count]), np.arange(count) + count * ~first_is_better)
