import pytest
from signed.world import World


@pytest.fixture
def world(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return World(capfd)
