"""Sees what V1's budget does to the logits, as it does it.

That budget changes its own state when it runs, so it cannot be run a second time on a scratch, as V2's kernel is.
It runs once, on the real logits, while torch shows each of its calls here before making it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

STORED_VALUE = 1e9
#: These neither change a tensor nor give out its memory.
_HARMLESS: tuple[Any, ...] = (
    torch.Tensor.shape.__get__,
    torch.Tensor.device.__get__,
    torch.Tensor.new_full,
    torch.Tensor.size,
)


class Write(NamedTuple):
    """`logits[rows, tokens] = values`, in tensors on the logits' device. With no `values`, each is STORED_VALUE."""

    rows: Any
    tokens: Any
    values: Any


class UnknownWrite(Exception):
    """The budget used the logits in a way that may have changed them, and that the tracer cannot follow."""


class LogitsWatch(TorchFunctionMode):  # type: ignore[misc]
    """Within a `with` block, calls `before_write` for a write to these logits. Every call is then made unchanged.

    Nothing is raised into the code that is watched. The first fault is left in `error`.
    """

    def __init__(self, logits: Any, before_write: Callable[[Any, Write], None]) -> None:
        super().__init__()
        self._logits, self._before_write = logits, before_write
        self._has_written = False
        self.error: Exception | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            if function not in _HARMLESS and self._is_among((*args, *kwargs.values())):
                self._note(function, args, kwargs)
        except Exception as error:
            self.error = self.error or error
        return function(*args, **kwargs)

    def _is_among(self, values: Iterable[Any]) -> bool:
        return any(
            value is self._logits or (isinstance(value, list | tuple) and self._is_among(value)) for value in values
        )

    def _note(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        write = None if kwargs or args[0] is not self._logits else _as_write(function, args)
        if write is None:
            raise UnknownWrite(f"the budget called {function.__name__} on the logits")
        if self._has_written:
            raise UnknownWrite("the budget wrote twice to the same logits")
        self._has_written = True
        self._before_write(self._logits, write)


def _as_write(function: Any, args: tuple[Any, ...]) -> Write | None:
    if function not in (torch.Tensor.index_put_, torch.Tensor.__setitem__) or len(args) != 3:
        return None
    logits, indices, values = args
    if type(indices) is not tuple or len(indices) != 2:
        return None
    rows, tokens = indices
    is_constant = type(values) is float and values == STORED_VALUE  # as in vLLM 0.21
    tensors = (rows, tokens) if is_constant else (rows, tokens, values)
    if not all(_is_vector(tensor, logits.device) and tensor.shape == rows.shape for tensor in tensors):
        return None
    if not rows.dtype == tokens.dtype == torch.int64:
        return None
    return Write(rows, tokens, None if is_constant else values)


def _is_vector(value: Any, device: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device == device and value.stride() == (1,)
