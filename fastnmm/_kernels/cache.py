"""Compiled kernels on disk, in place of numba's own cache.

numba's keeps an index that two processes can race to write, trusts a damaged file, does not notice a change in another
source file, and will not read a folder that it cannot write. Here each variant of a kernel is one file, which is named
after all that it depends on, carries a checksum, and appears whole or not at all.
"""

import contextlib
import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.misc.appdirs import user_cache_dir

KERNEL_SOURCES = "_kernels", "jit.py"  # all that is compiled
CHECKSUM_BYTES = 16


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:CHECKSUM_BYTES]


def _checksum_of_sources(source: Traversable) -> bytes:
    """Return the checksum of a Python file, or of all those in a folder. Either may lie in a zip archive."""
    if source.is_file():
        return _checksum(source.read_bytes())
    members = [member for member in source.iterdir() if member.name.endswith(".py") or member.name.isidentifier()]
    members = sorted((member for member in members if member.name != "__pycache__"), key=lambda member: member.name)
    return _checksum(b"".join(map(_checksum_of_sources, members)))


# Taken at import: a file that is edited while this process runs is no longer what it compiles.
SOURCES = b"".join(_checksum_of_sources(resources.files("fastnmm") / name) for name in KERNEL_SOURCES)


def folders() -> list[Path]:
    """Return the folders in which kernels are looked for. They are saved in the first of these that takes them."""
    if numba.config.CACHE_DIR:
        # Not the package's own name, under which it could hide the package from `import`.
        return [Path(numba.config.CACHE_DIR, "fastnmm-kernels")]
    return [Path(__file__).with_name("__pycache__"), Path(user_cache_dir("fastnmm", appauthor=False))]


def _write_whole(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _paths(name: str, key: object) -> list[Path]:
    """Return the paths at which a variant may lie. The key's text must say all that it depends on, but our sources."""
    whole_key = str((SOURCES, key, sys.implementation.cache_tag, numba.__version__, str(numba.config.OPT)))
    return [folder / f"{name}-{_checksum(whole_key.encode()).hex()}.nbc" for folder in folders()]


def load(name: str, key: object) -> tuple[Path, bytes] | None:
    """Return a variant's file and its code, unless it is missing or damaged."""
    for path in _paths(name, key):
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            checksum, code = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
            if checksum == _checksum(code):
                return path, code
    return None


def save(name: str, key: object, code: bytes) -> Path:
    """Write a variant's code to the first folder that takes it, and return its file."""
    *preferred, last = _paths(name, key)
    for path in preferred:
        with contextlib.suppress(OSError):
            return _write_whole(path, _checksum(code) + code)
    return _write_whole(last, _checksum(code) + code)


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """The variants of one of the CPU's kernels. A numba dispatcher calls these methods with its lock held."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__}.{function.__qualname__}"
        self.files: set[Path] = set()
        self.failure: OSError | None = None

    @staticmethod
    def _key(signature: Any, codegen: Any) -> object:
        return str(signature), codegen.magic_tuple(), numba.config.BOUNDSCHECK

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        found = load(self.name, self._key(signature, context.codegen()))
        if found is None:
            return None
        path, code = found
        self.files.add(path)
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Write a variant. With nowhere to write, or a full disk, the next process compiles again."""
        try:
            self.files.add(save(self.name, self._key(signature, compiled.codegen), serialize.dumps(compiled._reduce())))
        except OSError as error:
            self.failure = error
