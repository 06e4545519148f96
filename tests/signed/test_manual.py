"""The examples in docs/trust.md."""

import doctest
import json
import re
import shlex
import sys
from base64 import b64decode
from pathlib import Path

from icdsl import cli

MANUAL = Path(__file__).parents[2] / "docs" / "trust.md"


def test_the_commands_print_and_sign_what_the_manual_shows(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = MANUAL.read_text(encoding="utf-8")
    for name, text in re.findall(r"`(\w+\.icn)`:\n\n```icn\n(.*?)```", manual, re.DOTALL):
        Path(name).write_text(text, encoding="utf-8")
    sessions = "".join(re.findall(r"```console\n(.*?)```", manual, re.DOTALL))
    monkeypatch.setattr(sys, "stderr", sys.stdout)
    for line, wanted in re.findall(r"^\$ icdsl (.*)\n((?:[^$].*\n)*)", sessions, re.MULTILINE):
        assert cli.run(shlex.split(line)) == 0
        shown = re.sub(r"(?m)^\[ *[\d.]+ s\] .*\n", "", capfd.readouterr().out)
        assert doctest.OutputChecker().check_output(wanted, shown, doctest.ELLIPSIS), f"{line}\n{shown}"
    payload = json.loads(b64decode(json.loads(Path("east.json").read_text())["payload"]))
    assert json.loads(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1]) in payload["resources"]
    assert [key for key in payload if f"`{key}`" not in manual] == []
