import re

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from markertrace.lookup.search import Needle, Needles


def texts(least, most):
    return st.text("ab", min_size=least, max_size=most).map(str.encode)


def everywhere(text, block):
    return [match.start() for match in re.finditer(b"(?=%s)" % text, block)]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(text=texts(1, 12), parts=st.lists(texts(0, 9), min_size=1, max_size=4))
def test_a_needle_is_found_wherever_it_stands(text, parts):
    block = text.join(parts)
    assert sorted(Needle(text).positions(np.frombuffer(block, np.uint8))) == everywhere(text, block)


def test_a_needle_can_ask_for_a_digit_after_it():
    block = np.frombuffer(b'a - 0 - "POST - / - 9 - ', np.uint8)
    assert sorted(Needle(b" - ", then_a_digit=True).positions(block)) == [1, 17]


def test_one_of_many_needles_is_found_among_texts_that_begin_alike():
    needles = Needles([b" #000001aa", b" #ffffffaa", b" #777777aa"], common_start=b" #")
    block = b" #ffffffaa #000000aa #777777aa #fffffgaa #"
    assert needles.positions(np.frombuffer(block, np.uint8)).tolist() == [0, 20]
