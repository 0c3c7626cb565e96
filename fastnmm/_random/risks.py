"""The result of a simulation."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fastnmm._engine.blocks import Array
from fastnmm._inputs.units import unit_near

if TYPE_CHECKING:
    import pandas as pd


class _Fields(NamedTuple):
    risk: Any
    stderr: Any
    losses: Any


@np.errstate(invalid="ignore")  # a squared error that has overflowed leaves a risk of infinity, and NaN for its error
def _summary(losses: Array) -> _Fields:
    unit = unit_near(np.abs(losses).max())
    scaled = losses / unit
    stderr = scaled.std(ddof=1) / math.sqrt(losses.size) if losses.size > 1 else np.float64(math.nan)
    return _Fields(scaled.mean() * unit, stderr * unit, losses)


class SimulatedRisk(_Fields):
    """What `simulate_risk` returns: a named tuple of `risk`, `stderr` and `losses`.

    With a dict of estimators or of losses, each field is a dict with the same keys. With both, its keys are
    (estimator, loss).

    Attributes
    ----------
    risk : float or dict
        The mean loss.
    stderr : float or dict
        Its standard error, which is NaN with only one replicate.
    losses : ndarray or dict
        The loss on each replicate.
    labels : tuple
        The names (estimator, loss) for each entry of the fields, in order. The default loss is "squared_error".

    Examples
    --------
    >>> from fastnmm import james_stein, simulate_risk
    >>> risk, stderr, losses = simulate_risk(james_stein, np.zeros(10), sigma=1, rng=0)
    >>> losses.shape
    (1000,)
    """

    labels: tuple[tuple[Hashable, Hashable], ...]

    @classmethod
    def _of(cls, losses: Array, labels: Sequence[tuple[Hashable, Hashable]], keys: Sequence[Hashable] | None) -> Self:
        """From a row of losses for each label. The fields are dicts with these `keys`, if there are any."""
        summaries = [_summary(row) for row in losses]
        if keys is None:
            result = cls(*summaries[0])
        else:
            result = cls(*(dict(zip(keys, field, strict=True)) for field in zip(*summaries, strict=True)))
        result.labels = tuple(labels)
        return result

    def to_frame(self) -> "pd.DataFrame":
        """Make a tidy table of the risks. It needs pandas.

        Returns
        -------
        pandas.DataFrame
            A row for each estimator and loss, with the columns `estimator`, `loss`, `risk` and `stderr`.

        Examples
        --------
        >>> from fastnmm import james_stein, simulate_risk
        >>> simulate_risk(james_stein, np.zeros(10), sigma=1, rng=0).to_frame().round(1)
             estimator           loss  risk  stderr
        0  james_stein  squared_error   1.4     0.1
        """
        import pandas as pd

        is_keyed = isinstance(self.risk, dict)
        figures = zip(self.risk.values(), self.stderr.values(), strict=True) if is_keyed else [(self.risk, self.stderr)]
        rows = [(*names, *numbers) for names, numbers in zip(self.labels, figures, strict=True)]
        return pd.DataFrame(rows, columns=["estimator", "loss", "risk", "stderr"])
