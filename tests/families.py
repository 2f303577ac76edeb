"""Stand-in tokenizers with a family's special tokens, and traces in a model's own ids."""

import re

from markertrace.format.families import FAMILIES, ROLES
from tests import traces


def write_tokenizer(folder, name):
    """Bytes, and then the family's special tokens. Returns the tokenizer."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    family = FAMILIES[name]
    texts = [family.open, family.close, *(spelling for role in ROLES for spelling in family.spellings(role))]
    specials = [token for text in texts for token in re.findall(r"<[^<>]+>|｜DSML｜", text) or [text]]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def use_ids(monkeypatch, roles=None, **words):
    """Gives the words of tests.traces these ids, and its headers these roles."""
    for word, token in words.items():
        monkeypatch.setitem(traces.IDS, word, token)
    for role in ROLES:
        monkeypatch.setitem(traces.ROLES, role, (roles or {}).get(role, []))
