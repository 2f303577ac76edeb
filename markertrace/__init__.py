"""Says whether vLLM's thinking budget forced a reasoning close or the model sampled it.

For vLLM's LLM and AsyncLLM there are `enable()` and `loss_mask(output)`, which docs/guides/train.md describes.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from markertrace.runtime_patches.live.offline import enable, loss_mask

__all__ = ["enable", "loss_mask"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """They are imported on first use, as a bundle's copy of the analyzer has this file and not theirs."""
    if name not in __all__:
        raise AttributeError(f"module 'markertrace' has no attribute {name!r}")
    from markertrace.runtime_patches.live import offline

    return getattr(offline, name)
