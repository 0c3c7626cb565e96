"""Matrix products whose bits do not depend on the number of threads.

BLAS rounds the rows at the edge of each of its threads' shares differently, and a cluster's workers give it one thread.
Our tasks already fill the cores, so it has one everywhere.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fastnmm._engine.blocks import Array


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def one_thread() -> AbstractContextManager[Any]:
    """A call whose tasks take products goes inside this too: most builds of BLAS have one limit for all threads."""
    return _libraries().limit(limits=1)  # type: ignore[no-any-return]


def product(left: Array, right: Array) -> Array:
    """The sum over the last axis of `left` and the first of `right`."""
    with one_thread():
        return np.tensordot(left, right, axes=1)
