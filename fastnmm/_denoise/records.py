"""Joining and picking from records of fits.

A record is a frozen dataclass. Each field is an array whose first axis is the signal, another record, or None, which
stands for zeros.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from fastnmm._types import Array, Integers, Mask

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


def mapped(record: Record, function: Callable[[Array], Array]) -> Record:
    """Return the record with a function of each of its arrays."""
    result = object.__new__(type(record))  # a frozen dataclass's own constructor is several times slower
    fields = vars(result)
    for name, field in vars(record).items():
        if field is not None:
            field = function(field) if isinstance(field, np.ndarray) else mapped(field, function)
        fields[name] = field
    return result


def picked(record: Record, signals: Integers | slice) -> Record:
    """Return the record of some numbered signals."""
    return mapped(record, operator.itemgetter(signals))


def of_signals(record: Record, count: int, numbers: Integers) -> Record:
    """Return the part of a record of `count` signals that serves some numbered ones. That of one signal serves all."""
    first = int(numbers[0]) % count
    if first + len(numbers) > count or numbers[-1] - numbers[0] >= len(numbers):
        return picked(record, numbers % count)
    return record if len(numbers) == count else picked(record, slice(first, first + len(numbers)))


def of_channel(record: Record, signal: int, channel: int) -> Record:
    """Return the record of one channel, as if it were a signal. Any second axis of a field must be the channel."""
    index = slice(signal, signal + 1), slice(channel, channel + 1)
    return mapped(record, lambda field: field[index[: field.ndim]])


def chosen(first_is_better: Mask, first: Record, second: Record) -> Record:
    """Return each signal's fields from the better of two records."""
    if first_is_better.all():
        return first
    if not first_is_better.any():
        return second
    count = len(first_is_better)
    return picked(joined([first, second], [count, count]), np.arange(count) + count * ~first_is_better)
