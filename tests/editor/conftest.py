from cli.conftest import Done
from pytest import fixture

from icdsl import cli


@fixture
def icdsl(tmp_path, monkeypatch, capfd):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda line: Done(cli.run(line.split() if isinstance(line, str) else line), *capfd.readouterr())
