"""The two ways to launch a Triton kernel.

An ordinary launch spends most of its time in Python, finding the compiled kernel that fits its arguments. A direct one
asks Triton once for each variant of the arguments, and keeps the answer. That leans on Triton's internals, so a server
uses it only after the marker gate has compared the two on its device.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from markertrace.format.header import DIRECT, PLAIN

#: Triton compiles a kernel of its own for each pointer or integer that this divides.
ALIGNMENT = 16


class Launcher(Protocol):
    def launch(self, programs: int, variant: Hashable, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """Like `kernel[(programs,)](*args, **keywords)`.

        Launches with the same `variant` must have the same keywords, and arguments that Triton compiles alike.
        """


class PlainLauncher:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def launch(self, programs: int, variant: Hashable, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self._kernel[(programs,)](*args, **keywords)


class _Variant(NamedTuple):
    compiled: Any
    last_args: tuple[Any, ...]  # a compiled kernel takes no keywords, so those that are parameters follow in order


class DirectLauncher:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._variants: dict[Hashable, _Variant] = {}

    def launch(self, programs: int, variant: Hashable, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        known = self._variants.get(variant)
        if known is None:
            known = self._variants[variant] = self._look_up(programs, args, keywords)
        compiled, last_args = known
        compiled[programs, 1, 1](*args, *last_args)

    def _look_up(self, programs: int, args: Sequence[Any], keywords: Mapping[str, Any]) -> _Variant:
        """With `warmup`, Triton does all of an ordinary launch but the launch."""
        compiled = self._kernel.run(*args, grid=(programs,), warmup=True, **keywords)
        if compiled is None:  # the interpreter compiles nothing, and its kernels can be called in the same way
            compiled = self._kernel
        return _Variant(compiled, tuple(keywords[name] for name in self._kernel.arg_names[len(args) :]))


LAUNCHERS: Mapping[str, Callable[[Any], Launcher]] = {PLAIN: PlainLauncher, DIRECT: DirectLauncher}


def variant_of(args: Sequence[Any], keywords: Mapping[str, Any]) -> Hashable:
    """For a kernel that takes tensors and integers, and is specialised on all of them, as vLLM's are."""
    traits = [arg if type(arg) is int else (arg.dtype, arg.data_ptr() % ALIGNMENT == 0) for arg in args]
    return (*traits, *keywords.items())
