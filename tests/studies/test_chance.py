import pytest

from markertrace.chance import percent, rate_ruled_out, share_of


def test_an_interval_is_the_exact_one():
    assert str(share_of(7, 32)) == "7 of 32, 22% (9.3% to 40%)"
    assert str(share_of(0, 12)) == "0 of 12, 0% (0% to 26%)"
    assert str(share_of(12, 12)) == "12 of 12, 100% (74% to 100%)"


def test_a_share_of_nothing_has_no_figures():
    assert share_of(0, 0).high is None
    assert str(share_of(0, 0)) == "-"


@pytest.mark.parametrize("total", [1, 12, 5000])
def test_the_rate_that_is_ruled_out_would_be_missed_one_time_in_twenty(total):
    assert (1 - rate_ruled_out(total)) ** total == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("share", "text"), [(0, "0%"), (0.0002, "0.02%"), (0.012, "1.2%"), (0.5, "50%"), (0.9996, "99.96%"), (1, "100%")]
)
def test_a_rare_event_is_not_rounded_away(share, text):
    assert percent(share) == text
