from markertrace.bundles import layout
from markertrace.bundles.verify import verify
from tests.plans.standin import DEMO


def test_a_sealed_bundle_has_the_roles_that_its_names_give():
    roles = {file.path: file.role for file in verify(DEMO).files if file.path != layout.PUBLIC_LEDGER}
    assert len(roles) > 10
    assert roles == {name: layout.role_of(name) for name in roles}
