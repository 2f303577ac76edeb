"""Carries slabs from the device to the writer's thread, with neither side waiting for the other.

The writer makes no CUDA call, which could invalidate a graph capture. It fills what it has read with a word that no
slab holds, so a slab has arrived exactly when none of its words is that one, in whatever order the copy lands.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from markertrace.runtime_patches.tracer.layout import FIELDS, NOT_ARRIVED, Shape

STEPS_OF_SLACK = 512


class Ring:
    """Slabs are numbered from 0 for ever. Only the worker's thread moves `head`, and only the writer moves `tail`."""

    def __init__(self, shape: Shape, pinned: bool) -> None:
        self.capacity = STEPS_OF_SLACK * max(shape.slots, 16)
        self._tensor = torch.empty(
            self.capacity, FIELDS, shape.rows, dtype=torch.int32, device="cpu", pin_memory=pinned
        )
        self._array: NDArray[np.int32] = self._tensor.numpy()
        self._array.fill(NOT_ARRIVED)
        self.head = 0
        self.tail = 0

    def push(self, slabs: Any) -> bool:
        """Queue one copy on the current stream, behind the kernel that wrote `slabs`. False if the ring is full."""
        count, offset = slabs.shape[0], self.head % self.capacity
        padding = self.capacity - offset if offset + count > self.capacity else 0
        if self.head + padding + count - self.tail > self.capacity:
            return False
        if padding:
            self._array[offset:] = -1  # slabs of no slot, so that the copy need not be split
            self.head += padding
            offset = 0
        self._tensor[offset : offset + count].copy_(slabs, non_blocking=True)
        self.head += count
        return True

    def pop(self) -> NDArray[np.int32]:
        """The slabs from `tail` on that have arrived, as far as the end of the buffer."""
        offset = self.tail % self.capacity
        window = self._array[offset : offset + self.head - self.tail]
        slabs = window.copy()
        missing = (slabs == NOT_ARRIVED).ravel()
        if missing.any():
            slabs = slabs[: int(missing.argmax()) // slabs[0].size]
        window[: len(slabs)] = NOT_ARRIVED
        self.tail += len(slabs)
        return slabs
