"""The flags of `icdsl plan` that are for studies."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from icdsl.api.arguments import chosen
from icdsl.api.studying import MOST_WORKERS
from icdsl.base.diagnostics import Diagnostic, SpecError
from icdsl.cli import console
from icdsl.spec import Spec, Study
from icdsl.study.store import Store


def study_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("for a study")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="processes for its points (one for each core)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="run them on Dask's workers, as in tcp://head:8786")
    group.add_argument("--store", type=Path, metavar="DIR", help="where each is saved as it ends (the user's cache)")
    group.add_argument("--fresh", action="store_true", help="plan every point again, saved or not")


def study_options(
    spec: Spec,
    only: Sequence[str] | None,
    path: Path,
    workers: int | None,
    scheduler: str | None,
    store: Path | None,
    fresh: bool,
) -> dict[str, Any]:
    """As `icdsl.plan` takes them."""
    if workers is not None and not 0 <= workers <= MOST_WORKERS:
        raise SpecError(Diagnostic("out-of-range", f"`--workers` must be from 0 to {MOST_WORKERS:,}"))
    if not any(
        isinstance(spec.questions[name], Study) for name in chosen(spec.questions, only, "question", "the spec")
    ):
        given = {"--workers": workers, "--scheduler": scheduler, "--store": store, "--fresh": fresh or None}
        idle = (f"`{flag}` is for a study, and none is asked" for flag, value in given.items() if value is not None)
        console.show([Diagnostic("unused-flag", message, severity="warning") for message in idle])
        return {}
    if store and not _can_write_in(store):
        raise SpecError(Diagnostic("unwritable-file", f"cannot save points in `{store}`", help="name another folder"))
    folder = store or _usual_folder(path)
    return {"workers": workers, "scheduler": scheduler, "store": Store(folder, console.interject, fresh)}


def _usual_folder(spec: Path) -> Path:
    """The user's cache or, where that cannot be written, a folder beside the spec."""
    beside = spec.absolute().with_name(".icdsl") / "studies"
    with suppress(RuntimeError):
        variable, usual = ("LOCALAPPDATA", "AppData/Local") if sys.platform == "win32" else ("XDG_CACHE_HOME", ".cache")
        named = Path(os.environ.get(variable, ""))
        cache = (named if named.is_absolute() else Path.home() / usual) / "icdsl" / "studies"
        return cache if _can_write_in(cache) else beside
    return beside


def _can_write_in(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.access(folder, os.W_OK | os.X_OK)
    return False
