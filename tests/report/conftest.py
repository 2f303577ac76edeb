import pytest

from tests.report.pages import Page, save


@pytest.fixture
def page_of(tmp_path):
    return lambda receipt, tokenizer=None: Page(save(tmp_path, receipt), tokenizer)
