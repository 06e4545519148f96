"""A site that signs, and a planner who trusts it, in the working folder."""

import json
import shlex
from base64 import b64decode
from pathlib import Path
from typing import NamedTuple

from icdsl import cli
from icdsl.trust import envelope, keys
from icdsl.trust.payload import PAYLOAD_TYPE

ISSUED, DURING, EXPIRES = "2020-01-01T00:00:00Z", "2020-01-02T00:00:00Z", "2020-01-08T00:00:00Z"
EAST = "spiffe://east.example"
HALL = "cluster hall { nodes dgx { type = std.dgx_h100, count = 2 } }"
KEYS = 'keys = ["east.pub"]'
ONE_JOB = "job j { tasks w { devices = 8 } }\nallocate q { jobs = [j], on = [east] }"


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def refusals(self):
        assert self.status == 2, self.err
        return [found["code"] for found in self.json["diagnostics"] if found["severity"] == "error"]

    @property
    def answer(self):
        assert self.status == 0, self.err + self.out
        return self.json["answers"]["q"]


class World:
    def __init__(self, capture):
        self._capture = capture
        for name in ("east", "other"):
            assert self.run(f"trust keygen {name}").status == 0
        self.sign()
        self.trust()

    def run(self, line):
        return Done(cli.run(shlex.split(line) if isinstance(line, str) else line), *self._capture.readouterr())

    def sign(self, site=HALL, flags="--key east.key --version 3", domain="east", clusters="hall"):
        Path("site.icn").write_text(site)
        where = f"--domain {domain}.example --out {domain}.json"
        done = self.run(f"trust sign site.icn {clusters} {where} --valid 7d --at {ISSUED} {flags}")
        assert done.status == 0, done.err
        return done

    def trust(self, fields=KEYS, rest=ONE_JOB):
        self.write(f'domain east {{ name = "east.example", inventory = "east.json", {fields} }}\n{rest}')

    def write(self, text):
        Path("plan.icn").write_text(text)

    def plan(self, flags="", at=DURING):
        return self.run(f"plan plan.icn --json --at {at} {flags}")

    def resolve(self, identifier, flags="--json"):
        return self.run(["trust", "resolve", "plan.icn", identifier, "--at", DURING, *flags.split()])

    @property
    def envelope(self):
        return json.loads(Path("east.json").read_text())

    @property
    def payload(self):
        return json.loads(b64decode(self.envelope["payload"]))

    def store(self, document):
        Path("east.json").write_text(json.dumps(document))

    def resign(self, payload, payload_type=PAYLOAD_TYPE):
        """What a signer other than icdsl might write with the domain's own key."""
        data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.store(envelope.sealed(payload_type, data, [keys.read_private(Path("east.key"))]))


def findings(answer):
    return [finding["code"] for finding in answer["findings"]]
