"""A layer that makes the tiny model doubt its answer, on one prompt only.

A Markov chain cannot do that, as it has forgotten the prompt by then. So this layer goes before the others. Its
attention looks for the prompt's cue, and its MLP acts only where the cue was found and the last token is the answer's
last. Anywhere else it adds exactly zero, so no other prompt's logits change at all.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

#: How much of the doubt is mixed into the answer's last token. At temperature 1 it wins about one time in four.
DOUBT_SHARE = 0.85
#: Saturates a softmax, and makes SiLU as good as linear.
LARGE = 30.0


class SecondThoughts(NamedTuple):
    """Once the prompt has held `cue`, the model may take `after` for `as_if`, and go on from there."""

    cue: str
    after: str
    as_if: str


def doubting_layer(
    thoughts: SecondThoughts, ids: Mapping[str, int], ordinary: Mapping[str, Any], embedding_size: float
) -> dict[str, Any]:
    """`ordinary` is any layer's weights, for their shapes. Each token's embedding has `embedding_size` at its id."""
    layer = {name: np.zeros_like(value) for name, value in ordinary.items()}
    layer |= {name: value for name, value in ordinary.items() if "layernorm" in name}
    head_size, hidden_size = layer["self_attn.k_proj.weight"].shape
    normed = np.sqrt(hidden_size)  # a token's size after a norm
    steady = head_size // 2 - 1  # the dimension of a head that position turns the least
    cue_found = hidden_size - 1  # a dimension that no token has

    # The first head attends to the cue from anywhere, and sets cue_found to 1.
    layer["self_attn.q_proj.bias"][steady] = LARGE
    layer["self_attn.k_proj.weight"][steady, ids[thoughts.cue]] = np.sqrt(head_size) / normed
    layer["self_attn.v_proj.weight"][0, ids[thoughts.cue]] = 1 / normed
    layer["self_attn.o_proj.weight"][cue_found, 0] = 1

    # The first neuron multiplies the two conditions, and adds the doubt.
    layer["mlp.gate_proj.weight"][0, ids[thoughts.after]] = LARGE / normed
    layer["mlp.up_proj.weight"][0, cue_found] = embedding_size / normed
    layer["mlp.down_proj.weight"][ids[thoughts.as_if], 0] = DOUBT_SHARE * embedding_size / LARGE
    return layer
