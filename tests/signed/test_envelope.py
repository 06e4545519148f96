"""The envelope, against published figures and an independent implementation."""

import json
from base64 import b64decode, urlsafe_b64decode, urlsafe_b64encode
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_pem_public_key
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import CryptoSigner, SSlibKey

from icdsl.trust import envelope, keys

#: RFC 8037, appendices A.1 and A.3. It is published, so nothing may trust it.
RFC_KEY = Ed25519PrivateKey.from_private_bytes(urlsafe_b64decode("nWGxne_9WmC6hEr0kuwsxERJxWl7MmkZcDusAxyuf2A="))
RFC_THUMBPRINT = "kPrK_qmxVWaYVA9wwBF6Iuo3vVzz7TxHCTwXBygrS4k"


def test_a_key_is_known_by_its_thumbprint():
    assert keys.key_id(RFC_KEY.public_key()) == RFC_THUMBPRINT


def test_lengths_count_bytes_and_the_envelope_is_that_of_another_implementation():
    theirs = Envelope("größe".encode(), "type/é", {})
    theirs.sign(CryptoSigner(RFC_KEY, SSlibKey.from_crypto(RFC_KEY.public_key(), RFC_THUMBPRINT)))
    assert envelope.sealed("type/é", "größe".encode(), [RFC_KEY]) == theirs.to_dict()


def test_an_independent_verifier_accepts_what_we_sign_and_no_more(world):
    def verify(file, document):
        key = SSlibKey.from_crypto(load_pem_public_key(Path(file).read_bytes()), document["signatures"][0]["keyid"])
        return Envelope.from_dict(document).verify([key], 1)

    assert len(verify("east.pub", world.envelope)) == 1
    with pytest.raises(VerificationError):
        verify("other.pub", world.envelope)


def test_we_accept_what_an_independent_signer_writes(world):
    theirs = Envelope(json.dumps(world.payload, indent=1).encode(), world.envelope["payloadType"], {})
    theirs.sign(CryptoSigner(load_pem_private_key(Path("east.key").read_bytes(), None)))
    world.store(theirs.to_dict())
    assert world.plan().answer["verified"]


def test_either_alphabet_is_read_with_or_without_padding():
    sealed = envelope.sealed("t", b"\xff\xfe\xfb\xff", [RFC_KEY])
    for holder, key in ((sealed, "payload"), (sealed["signatures"][0], "sig")):
        holder[key] = urlsafe_b64encode(b64decode(holder[key])).decode().rstrip("=")
    assert envelope.opened(sealed, "t", [RFC_KEY.public_key()]) == (b"\xff\xfe\xfb\xff", RFC_THUMBPRINT)


@pytest.mark.parametrize("hint", [{}, {"keyid": "someone"}, {"keyid": [1]}])
def test_the_keyid_is_only_a_hint(world, hint):
    (mark,) = world.envelope["signatures"]
    world.store({**world.envelope, "signatures": [{"sig": "AAAA"}, {"sig": mark["sig"], **hint}]})
    assert world.plan().answer["details"]["inventories"][0]["key"] == mark["keyid"]
