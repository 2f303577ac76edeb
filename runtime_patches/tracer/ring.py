"""Carries slabs from the device to the writer's thread, with neither side waiting for the other.

The writer makes no CUDA call, which could invalidate a graph capture. It fills what it has read with a word that no
slab holds, so a slab has arrived exactly when none of its words is that one, in whatever order they land.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from markertrace.format.header import MAPPED
from markertrace.runtime_patches.tracer.layout import FIELDS, NOT_ARRIVED, WORD_BYTES, Shape

#: The ring holds this many full steps if they fit in MAX_BYTES, and otherwise as many as do, but never under MIN_STEPS.
MAX_STEPS = 512
MIN_STEPS = 64
MAX_BYTES = 128 << 20  # a power of two, as torch rounds pinned blocks up to one
_MIN_SLABS_A_STEP = 16  # small batches take quicker steps


def capacity_for(shape: Shape) -> int:
    """How many slabs a server's ring holds."""
    slabs_a_step = max(shape.slots, _MIN_SLABS_A_STEP)
    steps_that_fit = MAX_BYTES // (slabs_a_step * FIELDS * shape.rows * WORD_BYTES)
    return slabs_a_step * min(MAX_STEPS, max(MIN_STEPS, steps_that_fit))


class Ring:
    """Slabs are numbered from 0 for ever. Only the worker's thread moves `head`, and only the writer moves `tail`."""

    def __init__(self, shape: Shape, pinned: bool) -> None:
        self.capacity = capacity_for(shape)
        self.tensor = torch.empty(self.capacity, FIELDS, shape.rows, dtype=torch.int32, device="cpu", pin_memory=pinned)
        self._strides = self.tensor.stride()
        self._array: NDArray[np.int32] = self.tensor.numpy()
        self._array.fill(NOT_ARRIVED)
        self.head = 0
        self.tail = 0

    def push(self, slabs: Any) -> bool:
        """Queue one copy on the current stream, behind the kernel that wrote `slabs`. False if the ring is full."""
        size = slabs.shape
        first = self.reserve(size[0])
        if first is None:
            return False
        room = self.tensor.as_strided(size, self._strides, first * self._strides[0])  # quicker than a slice
        room.copy_(slabs, non_blocking=True)
        self.head += size[0]
        return True

    def reserve(self, count: int) -> int | None:
        """Where in `tensor` there is room for `count` slabs, or None. Move `head` once they are on their way."""
        first = self.head % self.capacity
        padding = self.capacity - first if first + count > self.capacity else 0
        if self.head + padding + count - self.tail > self.capacity:
            return None
        if not padding:
            return first
        self._array[first:] = -1  # slabs of no slot, so that a step need not be split
        self.head += padding
        return 0

    def pop(self) -> NDArray[np.int32]:
        """The slabs from `tail` on that have arrived, as far as the end of the buffer."""
        first = self.tail % self.capacity
        window = self._array[first : first + self.head - self.tail]
        slabs = window.copy()
        missing = (slabs == NOT_ARRIVED).ravel()
        if missing.any():
            slabs = slabs[: int(missing.argmax()) // slabs[0].size]
        window[: len(slabs)] = NOT_ARRIVED
        self.tail += len(slabs)
        return slabs


class SlabSender:
    """Takes each step's slabs to the ring: by a copy, or on the mapped path by having the kernel write them there."""

    def __init__(self, ring: Ring, shape: Shape, device: Any, path: str) -> None:
        self._ring, self._is_mapped = ring, path == MAPPED
        slabs = torch.zeros(shape.slots, FIELDS, shape.rows, dtype=torch.int32, device=device)
        self._slabs_by_count = [slabs[:count] for count in range(shape.slots + 1)]

    def send(self, count: int, gather: Callable[..., None], *args: Any) -> bool:
        """`gather(slabs, first, *args)` writes `count` slabs from index `first` on. False if the ring is full."""
        first = self._ring.reserve(count) if self._is_mapped else None
        if first is not None:
            gather(self._ring.tensor, first, *args)
            self._ring.head += count
            return True
        slabs = self._slabs_by_count[count]
        gather(slabs, 0, *args)
        return not self._is_mapped and self._ring.push(slabs)
