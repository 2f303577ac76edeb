import msgspec
import pytest

from markertrace.bundles import layout
from markertrace.bundles.verify import verify
from markertrace.plans.recording import events
from markertrace.plans.spec.site import Site
from tests.plans.standin import DEMO


def stored_keys(kind):
    return {field.encode_name for field in msgspec.structs.fields(kind)}


@pytest.mark.parametrize(
    ("tag", "key"),
    [
        ("sending", layout.JOURNAL_REQUEST_ID),
        ("replied", layout.JOURNAL_RESPONSE_ID),
        ("replied", layout.JOURNAL_CHOICES),
        ("ran", layout.JOURNAL_COMMAND_OUTPUT),
    ],
)
def test_the_journal_has_each_key_that_publishing_looks_for(tag, key):
    [event] = [each for each in msgspec.inspect.type_info(events.Event).types if each.tag == tag]
    assert key in stored_keys(event.cls)


def test_the_site_has_the_key_that_publishing_looks_for():
    assert layout.SITE_PRIVATE_VALUES in stored_keys(Site)


def test_a_sealed_bundle_has_the_roles_that_its_names_give():
    roles = {file.path: file.role for file in verify(DEMO).files if file.path != layout.PUBLIC_LEDGER}
    assert len(roles) > 10
    assert roles == {name: layout.role_of(name) for name in roles}
