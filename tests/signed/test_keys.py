"""Private keys are closed to others, never overwritten and never printed."""

import os
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from signed.world import EAST, ISSUED

from icdsl.trust import keys

SIGN = "trust sign site.icn hall --domain east.example --version 4"


def secret():
    return Path("east.key").read_text().splitlines()[1]


def test_a_private_key_is_closed_whatever_the_umask(world):
    before = os.umask(0)
    try:
        done = world.run("trust keygen west.example --json")
    finally:
        os.umask(before)
    assert Path("west.example.key").stat().st_mode & 0o777 == 0o600
    assert done.json["key"] == keys.key_id(keys.read_public(Path("west.example.pub")))
    assert Path("west.example.key").read_text().splitlines()[1] not in done.out + done.err


@pytest.mark.parametrize(("there", "other"), [("new.key", "new.pub"), ("new.pub", "new.key")])
@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to("nowhere")])
def test_keygen_replaces_nothing_and_leaves_no_half_pair(world, there, other, make):
    make(Path(there))
    assert world.run("trust keygen new --json").refusals == ["key-exists"]
    assert not Path(other).exists() and not Path("nowhere").exists()


@pytest.mark.parametrize("line", [f"{SIGN} --key east.key", f"{SIGN} --key other.key", f"plan plan.icn --at {ISSUED}"])
def test_no_output_replaces_a_private_key(world, line):
    before = secret()
    assert world.run(f"{line} --out east.key").status == 2
    assert secret() == before


@pytest.mark.parametrize("line", ["plan plan.icn", "check plan.icn", f"trust resolve plan.icn {EAST}"])
def test_a_private_key_among_the_keys_is_refused_unseen(world, line):
    world.trust('keys = ["east.pub", "east.key"]')
    done = world.run(f"{line} --json")
    assert done.refusals == ["private-key"] and secret() not in done.out + done.err


def test_a_private_key_in_any_other_place_is_not_shown(world):
    world.write('domain east { name = "east.example", inventory = "east.key", keys = ["east.pub"] }')
    pasted = [*SIGN.split(), "--out", "x.json", f"--key={Path('east.key').read_text()}"]
    for line in ("check plan.icn", "check east.key", "verify site.icn east.key", pasted):
        done = world.run(line)
        assert done.status == 2 and secret()[-20:] not in done.out + done.err, line


def test_what_is_not_one_ed25519_key_is_refused(world):
    curve = ec.generate_private_key(ec.SECP256R1()).public_key()
    for data in (
        b"",
        bytes(range(256)),
        curve.public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo),
        Path("east.pub").read_bytes() + Path("other.pub").read_bytes(),
    ):
        Path("east.pub").write_bytes(data)
        assert world.plan().refusals == ["bad-key"]
    assert world.run(f"{SIGN} --key other.pub --out x.json --json").refusals == ["bad-key"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_public_key_survives_being_mailed(world, encoding):
    lines = Path("east.pub").read_text().splitlines()
    Path("east.pub").write_bytes("".join(f"  {line} \r\n\r\n" for line in lines).encode(encoding))
    assert world.plan().answer["verified"]


def test_openssh_keys_serve_too(world):
    key = keys.read_private(Path("east.key"))
    Path("id").write_bytes(key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption()))
    Path("east.pub").write_bytes(key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH))
    world.sign(flags="--key id --version 4")
    assert world.plan().answer["details"]["inventories"][0]["version"] == 4


def test_signing_warns_of_a_key_that_others_can_read(world):
    assert "exposed-key" not in world.sign().err
    Path("east.key").chmod(0o644)
    assert "exposed-key" in world.sign().err


def test_a_key_is_rotated_without_a_gap(world):
    def accepted_by():
        verdicts = []
        for listed in ('"east.pub"', '"other.pub"', '"east.pub", "other.pub"'):
            world.trust(f"keys = [{listed}]")
            verdicts.append(world.plan().status == 0)
        return verdicts

    assert accepted_by() == [True, False, True]
    world.sign(flags="--key east.key --key other.key --version 4")
    assert accepted_by() == [True, True, True]
    world.sign(flags="--key other.key --version 5")
    assert accepted_by() == [False, True, True]


def test_an_inventory_does_not_replace_a_public_key(world):
    assert world.run(f"{SIGN} --key east.key --out east.pub --json").refusals == ["key-exists"]
    assert world.plan().answer["verified"]
