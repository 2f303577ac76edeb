from typing import get_args

from markertrace.plans.recording.events import Event

RELEASED_TAGS = {
    *("begun", "phase", "started", "ran", "check", "seen", "marked", "sending", "replied", "untraced", "judged"),
    *("examined", "skipped", "noted", "stopped", "vacated", "incumbent"),
}


def test_every_tag_that_a_stored_journal_may_have_still_names_an_event():
    assert {kind.__struct_config__.tag for kind in get_args(Event)} >= RELEASED_TAGS
