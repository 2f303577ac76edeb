import re
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from markertrace.lookup import search
from markertrace.lookup.reading import Block


def texts(least, most):
    return st.text("ab", min_size=least, max_size=most).map(str.encode)


def everywhere(text, content):
    return [match.start() for match in re.finditer(b"(?=%s)" % text, content)]


@settings(max_examples=150)
@given(text=texts(1, 12), parts=st.lists(texts(0, 9), min_size=1, max_size=4), window=st.integers(1, 20))
def test_a_text_is_found_once_wherever_it_stands_and_never_past_the_blocks_end(text, parts, window):
    content = text.join(parts)
    block, expected = Block(bytearray(content + text), len(content)), everywhere(text, content)
    with mock.patch.object(search, "WINDOW", window):
        assert sorted(search.positions_of([text], block)) == expected
    assert search.first_and_last(text, block) == expected[:1] + expected[-1:]


def test_one_of_many_texts_is_found_among_others_that_begin_alike():
    many = search.ManyTexts([b"#000001aa", b"#ffffffaa", b"#777777aa"])
    content = b"#ffffffaa #000000aa #777777aa #fffffgaa #"
    assert many.positions(Block(content, len(content))) == [0, 20]
    assert many.positions(Block(b"none\n#777777aa", 5)) == []
