"""How kernels are compiled and cached."""

import contextlib
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import overload, register_jitable
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


def kernel(function: Function) -> Function:
    """Compile an entry point on first use, and cache it on disk if any cache folder is writable."""
    # numba names cache files after the function, and notices neither new options nor a changed callee in another file.
    function.__qualname__ += f"_{_SOURCES:08x}"
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Function, compiled)


def helper(function: Function) -> Function:
    """Make a function callable from kernels."""
    return cast(Function, register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function))


def inline(function: Function) -> Function:
    """Make a function callable from the inner loops of kernels, at no cost."""
    return cast(Function, register_jitable(error_model="numpy", no_cfunc_wrapper=True, forceinline=True)(function))


def by_type(function: Callable[..., Any]) -> Callable[[Function], Function]:
    """Give kernels a `function` whose inlined code the decorated one chooses, from the types of the arguments."""
    return cast(Callable[[Function], Function], overload(function, strict=False, jit_options={"forceinline": True}))
