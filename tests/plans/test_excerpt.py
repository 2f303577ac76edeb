import pytest

from markertrace.format import records
from markertrace.plans.capture.excerpt import Excerpt, SentRequest

PROCESS = "0123abcd.0.aaaaaa"


def excerpt_of(lines, *sent):
    excerpt = Excerpt()
    for request in sent:
        excerpt.expect(request)
    for line in lines:
        excerpt.feed(line.removesuffix(b"\n"))
    return excerpt


def end_of(name):
    return b"".join(records.lines(PROCESS, 0, "end", name, 1, 0, b"{}"))


@pytest.mark.parametrize("name", ["chatcmpl-{}", "1_chatcmpl-{}", "cmpl-{}-0", "1_cmpl-{}-0"])
def test_our_request_is_kept_under_each_name_that_vllm_gives_it(name):
    ours, theirs = end_of(name.format("ours")), end_of(name.format("theirs"))
    assert excerpt_of([theirs, ours], SentRequest("ours", choices=2)).trace_log() == ours


def test_a_request_is_whole_once_every_choice_has_ended():
    request = SentRequest("ours", choices=2)
    ends = [end_of("0_cmpl-ours-0"), end_of("1_cmpl-ours-0")]
    gaps = [excerpt_of(ends[:count], request).gap(request, ranks=1) for count in range(3)]
    assert "no record with its id" in gaps[0] and "Not every rank" in gaps[1] and gaps[2] is None


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_header_with_a_line_lost_gives_way_to_its_whole_repeat(lost):
    body = b'{"padding":"%b"}' % (b"x" * 2000)
    broken, whole, repeat = (records.lines(PROCESS, sequence, "header", "-", 0, 0, body) for sequence in (0, 10, 20))
    assert len(broken) == 3
    del broken[lost]
    assert excerpt_of(broken + whole + repeat).trace_log() == b"".join(whole)
