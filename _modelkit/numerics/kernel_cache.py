"""Compiled kernels on disk, each stamped with every source that can have gone into it.

numba's own cache stamps only a kernel's file, though the machine code holds copies of the kernels
and constants that it uses from others. It also fails the call if a file is damaged or unwritable.
"""

import contextlib
import functools
import hashlib
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np
from numba.core import caching, serialize

_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*|.*)", re.MULTILINE)
_VERSIONS = f"{numba.__version__} {llvmlite.__version__} {np.__version__}"


class KernelCache(caching.NullCache):
    """One file for each signature and processor. Whatever goes wrong with it, numba compiles."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Read at import, since an upgrade may replace the files before the first call.
        # A loop that is made around a kernel takes its name, but has a source of its own.
        own = [function.__module__, function.__globals__["__name__"]]
        modules = dict.fromkeys([*own, *getattr(function, "sources", ())])
        self._stamp = b"".join(map(source_stamp, modules))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        with contextlib.suppress(Exception):
            content = self._path(sig, target_context.codegen()).read_bytes()
            seal, payload = content[:32], content[32:]
            if seal == self._seal(payload):
                return self._format.rebuild(target_context, pickle.loads(payload))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        with contextlib.suppress(Exception):
            if self._format.check_cachable(cres):
                payload = serialize.dumps(self._format.reduce(cres))
                _replace(self._path(sig, cres.codegen), self._seal(payload) + payload)

    @functools.cached_property
    def _format(self) -> Any:
        """numba's choice of folder, and its way of pickling machine code."""
        return caching.CompileResultCacheImpl(self._function)

    def _path(self, sig: Any, codegen: Any) -> Path:
        variant = repr((sig, codegen.magic_tuple(), sys.implementation.cache_tag))
        name = f"{self._function.__module__.rpartition('.')[2]}.{self._function.__name__}"
        digest = hashlib.sha256(variant.encode()).hexdigest()[:16]
        return Path(self._format.locator.get_cache_path(), f"{name}.{digest}.nbc")

    def _seal(self, payload: bytes) -> bytes:
        """A stale file and a damaged one fail the same check."""
        return hashlib.sha256(self._stamp + payload).digest()


def source_stamp(module: str) -> bytes:
    """A digest of a module, and of all that it imports from its package and from this one."""
    if known := _source(module).stamp:
        return known
    packages = module.partition(".")[0], "_modelkit"
    digests, waiting = {}, [module]
    while waiting:
        name = waiting.pop()
        if name not in digests and name in sys.modules and name.partition(".")[0] in packages:
            source = _source(name)
            digests[name] = source.digest
            waiting += source.imports
    stamp = hashlib.sha256(repr((_VERSIONS, sorted(digests.items()))).encode()).digest()
    _SOURCES[module] = _SOURCES[module]._replace(stamp=stamp)
    return stamp


class _Source(NamedTuple):
    spec: Any  # a reloaded module has a new one
    digest: str
    imports: list[str]  # every name that may be a module
    stamp: bytes = b""  # once its first kernel has asked


_SOURCES: dict[str, _Source] = {}


def _source(name: str) -> _Source:
    module = sys.modules[name]
    if name not in _SOURCES or _SOURCES[name].spec is not module.__spec__:
        content = Path(getattr(module, "__file__", None) or "").read_bytes()
        imports: list[str] = []
        for parent, listed in _IMPORT.findall(content.decode(errors="replace")):
            names = re.findall(r"[\w.]+", listed)
            imports += [parent, *(f"{parent}.{child}" for child in names)] if parent else names
        _SOURCES[name] = _Source(module.__spec__, hashlib.sha256(content).hexdigest(), imports)
    return _SOURCES[name]


def _replace(path: Path, content: bytes) -> None:
    """Other processes see the old file or the new one, never a part."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
