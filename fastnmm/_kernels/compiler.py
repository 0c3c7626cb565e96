"""How kernels are compiled."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import numba
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import overload, register_jitable

from fastnmm._kernels.cache import KernelCache

Kernel = Callable[..., Any]
Formula = Callable[..., Any]
Constants = tuple[Any, ...]  # what a formula takes after its operands: numbers, tables, and records of them
Function = TypeVar("Function", bound=Callable[..., Any])

# NumPy's error model gives infinity for a division by zero, where Python's would test every divisor.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}

KERNELS: list[Any] = []  # every kernel's dispatcher
FORMULAS: dict[Formula, bool] = {}  # every formula, and whether it takes vectors


def _refuse_without_compiler(*arguments: Any) -> NoReturn:
    raise RuntimeError("fastnmm's kernels exist only as compiled code: unset NUMBA_DISABLE_JIT to call them")


def shielded(compile_for: Callable[..., Any], *arguments: Any) -> Any:
    """Compile on another thread if this is the main one, where Python runs signal handlers.

    LLVM calls back into Python, and an exception that is raised there, as Ctrl-C's is, is lost or breaks the compiler.
    Raised here, it ends the wait, and the compilation finishes by itself.
    """
    if threading.current_thread() is not threading.main_thread() or global_compiler_lock.is_locked():
        return compile_for(*arguments)
    outcome: Future[Any] = Future()

    def compile_and_report() -> None:
        try:
            outcome.set_result(compile_for(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    compiler = threading.Thread(target=compile_and_report, name="fastnmm compiler")
    try:
        compiler.start()
    except RuntimeError:  # the system, or an interpreter that is exiting, refuses a thread
        compile_and_report()
    else:
        outcome.exception()  # waits; an interrupted `join` would leave Python thinking that the thread had ended
        compiler.join()
    return outcome.result()


def kernel(function: Function) -> Function:
    """Compile an entry point on first use, and cache it on disk.

    One that Python calls must return only numbers. To hand back an array or a record, numba runs Python code and does
    not check whether Ctrl-C has struck there, which can crash the interpreter.
    """
    if numba.config.DISABLE_JIT:
        return cast(Function, functools.wraps(function)(functools.partial(_refuse_without_compiler)))
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    dispatcher._compile_for_args = functools.partial(shielded, dispatcher._compile_for_args)
    KERNELS.append(dispatcher)
    return cast(Function, dispatcher)


def helper(function: Function) -> Function:
    """Make a function callable from kernels. From Python it runs as it is written."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def inline(function: Function) -> Function:
    """Make a function callable from the inner loops of kernels, at no cost."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def leaf(function: Function) -> Function:
    """Inline a function that allocates nothing. numba then does not count references to its arrays."""
    return cast(Function, register_jitable(forceinline=True, _nrt=False, **_OPTIONS)(function))


def formula(function: Function) -> Function:
    """Mark a function of values that each back end may build its loops from. See `formulas` for what it may do."""
    FORMULAS[function] = True
    return leaf(function)


def scalar_formula(function: Function) -> Function:
    """Mark a formula that branches or loops on its values, and so takes them one at a time."""
    FORMULAS[function] = False
    return leaf(function)


def leaf_helper(function: Function) -> Function:
    """Make a function that allocates nothing callable from kernels, without inlining it."""
    return cast(Function, register_jitable(_nrt=False, **_OPTIONS)(function))


def allocating(function: Function) -> Function:
    """Inline a function that allocates though its caller is a leaf, as the loops around maps and sums are."""
    return cast(Function, register_jitable(forceinline=True, _nrt=True, **_OPTIONS)(function))


def by_type(function: Callable[..., Any]) -> Callable[[Function], Function]:
    """Give kernels a `function` whose inlined code the decorated one chooses, from the types of the arguments."""
    return cast(Callable[[Function], Function], overload(function, strict=False, jit_options={"forceinline": True}))


def compiled_only(choose: Callable[..., Kernel | None]) -> Kernel:
    """Make a function for kernels, whose inlined body the decorated one chooses from the types of the arguments."""

    def stub(*arguments: object) -> NoReturn:
        raise NotImplementedError("only compiled code calls this")

    by_type(stub)(choose)
    return stub


def named(original: Formula, suffix: str) -> Callable[[Function], Function]:
    """Name a closure after its formula. Compiled code is linked and cached by name, so each needs its own."""

    def rename(function: Function) -> Function:
        function.__module__ = original.__module__
        function.__name__ = function.__qualname__ = original.__name__ + suffix
        return function

    return rename


def cached_files() -> set[Path]:
    """Return the file of each variant that this process has compiled or loaded, or raise if one was not saved."""
    files = set()
    for dispatcher in KERNELS:
        if dispatcher._cache.failure is not None:
            raise OSError(f"a compiled kernel could not be saved: {dispatcher._cache.failure}")
        files |= dispatcher._cache.files
    return files


class _Notice(event.Listener):  # type: ignore[misc]
    """Tells someone at a terminal, once, why a call is taking seconds."""

    given = False

    def on_start(self, compilation: Any) -> None:
        if self.given or compilation.data["dispatcher"] not in KERNELS:
            return
        self.given = True
        if sys.stderr is not None and sys.stderr.isatty():
            print("fastnmm: compiling kernels for this machine, which later runs will reuse", file=sys.stderr)

    def on_end(self, compilation: Any) -> None:
        pass


NOTICE = _Notice()
event.register("numba:compile", NOTICE)

if hasattr(os, "register_at_fork"):
    # A fork waits for a compilation on another thread to end. The child would inherit its lock, and never get it.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
