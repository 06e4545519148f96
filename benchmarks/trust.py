"""Verifying signed domains, beside securesystemslib checking the same signatures and parsing the same payloads.

    python benchmarks/trust.py [--domains 20] [--nodes 500]

Each domain is a leaf-spine cluster of DGX H100s, half of whose nodes run a job. Figures are CPU time.
"""

import argparse
import json
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

import icdsl
from icdsl.api.signing import statement_about
from icdsl.spec.domain import Domain
from icdsl.trust import clock, keys
from icdsl.trust.signed import signed, trust


def write_domain(folder: Path, name: str, nodes: int) -> Domain:
    running = "".join(
        f'running r{at} {{ node = "dgx-{at}", devices = range(0, {1 + at % 8}), cpus = 8, account = "t{at % 7}" }}\n'
        for at in range(0, nodes, 2)
    )
    text = f'cluster hall {{ nodes dgx {{ type = std.dgx_h100, count = {nodes} }}, fabric {{ shape = "leaf_spine" }}\n'
    cluster, now = icdsl.loads(f"{text}{running}}}").declarations["hall"], clock.now()
    assert isinstance(cluster, icdsl.spec.Cluster)
    private, public, inventory = (folder / f"{name}.{suffix}" for suffix in ("key", "pub", "json"))
    keys.generate(private, public)
    statement = statement_about([cluster], name, 1, now, now + timedelta(days=1))
    inventory.write_text(signed(statement, [keys.read_private(private)]))
    return Domain(name=name, inventory=inventory, keys=(public,))


def peer(domain: Domain) -> None:
    assert domain.keys and isinstance(domain.inventory, Path)
    key, envelope = keys.read_public(domain.keys[0]), Envelope.from_dict(json.loads(domain.inventory.read_text()))
    envelope.verify([SSlibKey.from_crypto(key, keys.key_id(key))], 1)
    json.loads(envelope.payload)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--domains", type=int, default=20)
    parser.add_argument("--nodes", type=int, default=500)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        domains = [write_domain(Path(folder), f"site{at}.example", options.nodes) for at in range(options.domains)]
        size = sum(path.stat().st_size for path in Path(folder).glob("*.json"))
        print(f"{options.domains} domains of {options.nodes:,} nodes, {size / 1e6:.1f} MB")
        steps: dict[str, Callable[[Domain], object]] = {
            "icdsl: signature, payload and every rule": lambda domain: trust(domain, clock.now()),
            "icdsl: a later phase of the run": lambda domain: trust(domain, clock.now()),
            "securesystemslib and json: signature and parsing alone": peer,
        }
        for label, step in steps.items():
            began = time.process_time()
            for domain in domains:
                step(domain)
            print(f"{time.process_time() - began:7.3f} s  {label}")


if __name__ == "__main__":
    main()
