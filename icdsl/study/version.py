"""Which icdsl this is, exactly: a checkout that is edited keeps its version number, and changes its answers."""

import hashlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import icdsl
from icdsl.base.data import DATA

#: The libraries whose releases may break a tie another way.
_LIBRARIES = ("highspy", "pulp", "numpy", "scipy", "numba", "networkx", "gurobipy")


@cache
def fingerprint() -> str:
    """The version, and a digest of the code, the catalogue and the solvers' profiles."""
    package, digest = Path(icdsl.__file__).parent, hashlib.sha256()
    for folder, pattern in ((package, "**/*.py"), (DATA, "specs/std/*.icn"), (DATA, "solvers/*.toml")):
        for name in sorted(path.relative_to(folder).as_posix() for path in folder.glob(pattern)):
            with suppress(OSError):
                digest.update(name.encode() + b"\0" + (folder / name).read_bytes().replace(b"\r\n", b"\n"))
    return f"{icdsl.__version__}+{digest.hexdigest()[:12]}"


@cache
def libraries() -> tuple[str, ...]:
    found = []
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return tuple(found)
