import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MARKERTRACE_API_KEY", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
