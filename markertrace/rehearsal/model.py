"""Writes a tiny model whose next token depends only on the last one, with a real MTP head."""

from __future__ import annotations

import itertools
import json
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from markertrace.rehearsal.second_thoughts import SecondThoughts, doubting_layer

OPEN, CLOSE, TURN_START, TURN_END = "<think>", "</think>", "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LIKELY = 14.0  # the logit of a chain's next token; every token off the chain has 0
NEVER = -1000.0  # a logit that gives no probability at all
HEADS, HEAD_SIZE, MLP_SIZE = 4, 96, 32
HIDDEN_SIZE = HEADS * HEAD_SIZE
EMBEDDING_SIZE = np.sqrt(HIDDEN_SIZE) * 10


@dataclass(frozen=True)
class Chain:
    """A model's whole behaviour. Ids are the 256 bytes, TURN_START, TURN_END, OPEN, CLOSE, `specials`, `words`."""

    #: (previous token, next token) -> logit
    edges: Mapping[tuple[str, str], float]
    #: Follows every token that has no edge, such as the prompt's last.
    first: str = OPEN
    #: The MTP head takes each key for its value, so its next draft is wrong and is rejected.
    misdrafts: Mapping[str, str] = field(default_factory=dict)
    specials: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    chat_template: str = CHAT_TEMPLATE
    layers: int = 1
    #: It adds a layer, and its cue as the last id.
    second_thoughts: SecondThoughts | None = None

    @property
    def cues(self) -> tuple[str, ...]:
        """Tokens that only a prompt can hold."""
        return (self.second_thoughts.cue,) if self.second_thoughts else ()


def path(*tokens: str) -> dict[tuple[str, str], float]:
    return dict.fromkeys(itertools.pairwise(tokens), LIKELY)


def alphabet() -> Chain:
    """Greedy, it says <think>a..z</think>ABCDEFGH. When sampling it may skip letters or close early."""
    letters = string.ascii_lowercase
    detours = {(letter, letters[(i + 7) % len(letters)]): LIKELY - 1.0 for i, letter in enumerate(letters)}
    early_closes = {(letter, CLOSE): LIKELY - 1.6 for letter in letters}
    main = path(OPEN, *letters, CLOSE, *"ABCDEFGH", TURN_END, "!", "!")
    return Chain(detours | early_closes | main, misdrafts={"e": "k", "m": "p", "C": "E"})


def write_model(folder: Path, chain: Chain | None = None) -> Path:
    from safetensors.numpy import save_file

    chain = chain or alphabet()
    folder.mkdir(parents=True, exist_ok=True)
    ids = _write_tokenizer(folder, chain)
    config = {
        "architectures": ["MiMoForCausalLM"],
        "model_type": "qwen2",
        "torch_dtype": "float32",
        "vocab_size": len(ids),
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": MLP_SIZE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 1,
        "num_hidden_layers": chain.layers + bool(chain.second_thoughts),
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 16384,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": ids[TURN_END],
    }
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    weights = {name: np.ascontiguousarray(value, np.float32) for name, value in _weights(chain, ids).items()}
    save_file(weights, str(folder / "model.safetensors"))
    return folder


def _write_tokenizer(folder: Path, chain: Chain) -> dict[str, int]:
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    byte_level = pre_tokenizers.ByteLevel
    tokenizer = Tokenizer(models.BPE(dict(zip(sorted(byte_level.alphabet()), itertools.count())), merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), decoders.ByteLevel()
    specials = {TURN_START, TURN_END, *chain.specials}
    for text in (TURN_START, TURN_END, OPEN, CLOSE, *chain.specials, *chain.words, *chain.cues):
        tokenizer.add_tokens([AddedToken(text, normalized=False, special=text in specials)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": TURN_END,
        "chat_template": chain.chat_template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    return dict(tokenizer.get_vocab())


def _weights(chain: Chain, ids: Mapping[str, int]) -> dict[str, Any]:
    """Embeddings are one-hot and large, so the final norm hands the output layer the last token alone."""
    logits = np.zeros((len(ids), HIDDEN_SIZE))
    logits[ids[chain.first]] = LIKELY
    logits[ids[chain.first], [ids[previous] for previous, _ in chain.edges]] = 0
    for (previous, following), logit in chain.edges.items():
        logits[ids[following], ids[previous]] = logit
    logits[[ids[cue] for cue in chain.cues]] = NEVER
    draft_view = np.identity(HIDDEN_SIZE)
    for token, mistaken_for in chain.misdrafts.items():
        draft_view[:, ids[token]] = np.identity(HIDDEN_SIZE)[ids[mistaken_for]]

    head, scale = "model.mtp_layers.0", np.sqrt(HIDDEN_SIZE)
    weights = {
        "model.embed_tokens.weight": np.eye(len(ids), HIDDEN_SIZE) * EMBEDDING_SIZE,
        "model.norm.weight": np.ones(HIDDEN_SIZE),
        "lm_head.weight": logits / scale,
        f"{head}.input_proj.weight": np.concatenate([np.zeros_like(draft_view), draft_view], axis=1),
    }
    weights |= {f"{head}.{name}_layernorm.weight": np.ones(HIDDEN_SIZE) for name in ("token", "hidden", "final")}
    noise = np.random.default_rng(7)
    layers = [_faint_layer(noise) for _ in range(chain.layers)]
    if chain.second_thoughts:
        layers.insert(0, doubting_layer(chain.second_thoughts, ids, layers[0], EMBEDDING_SIZE))
    by_prefix = {f"model.layers.{number}": layer for number, layer in enumerate(layers)} | {head: _faint_layer(noise)}
    for prefix, layer in by_prefix.items():
        weights |= {f"{prefix}.{name}": value for name, value in layer.items()}
    return weights


def _faint_layer(noise: np.random.Generator) -> dict[str, Any]:
    """Attention and an MLP that do real work, too weakly to change the chain."""
    sizes = {"q": HIDDEN_SIZE, "k": HEAD_SIZE, "v": HEAD_SIZE}
    shapes = {f"self_attn.{name}_proj": (size, HIDDEN_SIZE) for name, size in sizes.items()} | {
        "self_attn.o_proj": (HIDDEN_SIZE, HIDDEN_SIZE),
        "mlp.gate_proj": (MLP_SIZE, HIDDEN_SIZE),
        "mlp.up_proj": (MLP_SIZE, HIDDEN_SIZE),
        "mlp.down_proj": (HIDDEN_SIZE, MLP_SIZE),
    }
    return (
        {f"{name}.weight": noise.normal(scale=0.01, size=shape) for name, shape in shapes.items()}
        | {f"self_attn.{name}_proj.bias": np.zeros(size) for name, size in sizes.items()}
        | {f"{name}_layernorm.weight": np.ones(HIDDEN_SIZE) for name in ("input", "post_attention")}
    )
