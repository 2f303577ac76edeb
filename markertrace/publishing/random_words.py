"""Finds long words that look drawn at random, as keys of any make do.

In names and prose, most neighbouring letters are a pair that English often has. In a random word few are.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

MIN_LENGTH = 20
_RUN = re.compile(rf"[A-Za-z0-9+/_-]{{{MIN_LENGTH},}}")
_UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_SEPARATOR = re.compile(r"[+/_-]")
_HEX = re.compile(r"[0-9a-f]+|[0-9A-F]+")
#: The 200 commonest pairs in the words of Python's standard library: each letter, and those that follow it.
_FOLLOWERS = (
    "a:bcdgilmnprstuy b:aeilosu c:aehiklortu d:aeiorsu e:acdefglmnprstvwx f:aefiloru g:einrs h:aeio "
    "i:abcdefglmnoprstvz k:ei l:adeilostuy m:abeiopu n:acdefgiostuv o:bcdlmnoprstuvw p:aeiloprt q:u "
    "r:acdegimnorstuy s:acehilopstu t:acehilorstuy u:abeilmnprst v:aei w:aei x:pt y:p z:e "
)
_COMMON_PAIRS = {group[0] + follower for group in _FOLLOWERS.split() for follower in group[2:]}
_MAX_SHARE_OF_COMMON_PAIRS = 0.5
#: Base64 has a separator in 32 characters. A path or a model's name has many more.
_MIN_CHARACTERS_A_SEPARATOR = 8
_MIN_DISTINCT_CHARACTERS = 6


def random_words(text: str) -> Iterator[str]:
    for run in _RUN.findall(text):
        parts = _SEPARATOR.split(run)
        found = [part for part in parts if len(part) >= MIN_LENGTH and _looks_random(part)] or _UUID.findall(run)
        has_few_separators = len(run) >= _MIN_CHARACTERS_A_SEPARATOR * (len(parts) - 1)
        if has_few_separators and not any(map(_HEX.fullmatch, found)) and _looks_random(run):
            found = [run]
        yield from found


def _looks_random(word: str) -> bool:
    if len(set(word)) < _MIN_DISTINCT_CHARACTERS or _is_in_order(word):
        return False
    pairs = [pair for pair in map("".join, pairwise(word)) if pair.isalnum() and not pair.isdigit()]
    is_a_number = sum(map(str.isalpha, word)) <= 1
    common = sum(map(_is_common, pairs))
    return not is_a_number and (bool(_HEX.fullmatch(word)) or common < _MAX_SHARE_OF_COMMON_PAIRS * len(pairs))


def _is_common(pair: str) -> bool:
    begins_a_word = pair[0].islower() and pair[1].isupper()
    return not begins_a_word and pair.lower() in _COMMON_PAIRS


def _is_in_order(word: str) -> bool:
    """Such as the alphabet, or a count."""
    steps = sum(0 <= ord(second) - ord(first) <= 1 for first, second in pairwise(word))
    return 2 * steps > len(word)
