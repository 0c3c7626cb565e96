"""The descriptions of parameters that several public functions share, as in SciPy's `docfiller`.

A line of a docstring such as ``{z, sigma, axis}`` stands for those entries, which `help()` then shows in full.
"""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

Documented = TypeVar("Documented", bound=Callable[..., Any])

SHARED = {
    "z": """z : array_like
        The noisy values, which must be finite.""",
    "mu": """mu : array_like
        The true means.""",
    "sigma": """sigma : float or array_like
        The standard deviation of the noise: one number, one for each vector, or one for each element. An array must
        have as many dimensions as the data.""",
    "sigma_per_vector": """sigma : float or array_like
        The standard deviation of the noise: one number, or one for each vector, with as many dimensions as the
        data.""",
    "threshold": """threshold : float or array_like
        At least 0. An array must have as many dimensions as the data, and broadcast against it.""",
    "target": """target : float, array_like or "mean", default 0
        What to shrink toward. "mean" is each vector's own mean.""",
    "positive": """positive : bool, default True
        Whether the factor is cut off at 0, which always lowers the risk.""",
    "axis": """axis : int or str, optional
        Each slice along it is a vector of its own. By default the whole array is one.""",
    "keepdims": """keepdims : bool, default False
        Whether the result keeps the reduced axes, with length 1.""",
    "out": """out : ndarray, optional
        Where to write the result. It may be `z` itself.""",
    "workers": """workers : int, optional
        The most threads to use; by default, one for each core. The result does not depend on it.""",
    "progress": """progress : bool, default False
        Whether to show a progress bar.""",
}


def documented(**own: str) -> Callable[[Documented], Documented]:
    """Fill in a docstring from the SHARED entries, and from any of a module's `own`, which are written like them."""
    entries = SHARED | own

    def expand(line: re.Match[str]) -> str:
        indent, names = line.groups()
        texts = [inspect.cleandoc(entries[name]).replace("\n", "\n    ") for name in names.split(", ")]
        return textwrap.indent("\n".join(texts), indent)

    def fill(function: Documented) -> Documented:
        if function.__doc__:  # `python -OO` drops it
            function.__doc__ = re.sub(r"(?m)^( *)\{([\w, ]+)\}$", expand, function.__doc__)
        return function

    return fill
