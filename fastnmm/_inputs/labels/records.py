"""The labels of an array, apart from its values and whichever library they came from."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

Index = Any  # a pandas.Index, which xarray uses too


@dataclass(frozen=True, eq=False)
class Axis:
    name: Hashable | None  # pandas' axes need not have one
    index: Index | None  # xarray's need not have one
    length: int


@dataclass(frozen=True, eq=False)
class Labels(ABC):
    """What must be known of a labelled array to align others with it, and to label results like it."""

    axes: tuple[Axis, ...]
    # The axes that a denoiser smooths. More data, or a sample of noise, may lie anywhere along these.
    signal_axes: tuple[int, ...] = field(default=(), kw_only=True)

    # Whether names alone say which axis is which. In pandas, so does being the index or the columns.
    goes_by_name: ClassVar[bool]

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def names(self) -> tuple[Hashable | None, ...]:
        return tuple(axis.name for axis in self.axes)

    def named(self, name: Hashable | None) -> int | None:
        """The number of the one axis with this name, if there is one."""
        if name is None or self.names.count(name) != 1:
            return None
        return self.names.index(name)

    def describe(self, axis: int) -> str:
        """An axis, as a message calls it."""
        return repr(self.names[axis])

    def axis_number(self, name: str, argument: str) -> int:
        """The axis that the user means by `name`."""
        number = self.named(name)
        if number is None:
            raise ValueError(f"{argument} names {name!r}, which is not among the dimensions {self.names}")
        return number

    def flat_index(self) -> Index:
        """A pandas index with a label for each element, in C order."""
        import pandas as pd

        indexes = [pd.RangeIndex(axis.length) if axis.index is None else axis.index for axis in self.axes]
        if not indexes:
            return pd.RangeIndex(1)
        if len(indexes) == 1:
            return indexes[0] if indexes[0].nlevels > 1 else indexes[0].rename(self.names[0])
        return pd.MultiIndex.from_product([index.to_flat_index() for index in indexes], names=self.names)

    @abstractmethod
    def wrap(self, values: Any) -> Any:
        """Values of the data's shape, with these labels."""

    @abstractmethod
    def wrap_reduced(self, values: Any, axis: int | None) -> Any:
        """A figure for each vector along `axis`, with the labels that remain. The axis may be kept, with length 1."""

    @abstractmethod
    def renamed(self, name: Hashable | None) -> Self:
        """The labels for another quantity: it has its own name, and not the data's attributes, such as units."""
