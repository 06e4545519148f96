"""The command. Each subcommand's module has `arguments`, and a function that takes them and returns the exit status."""

import gc
import os
import signal
import sys
import traceback
from argparse import REMAINDER
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple, NoReturn

from icdsl import __version__
from icdsl.base.collecting import collect_rarely
from icdsl.base.diagnostics import Diagnostic, SpecError, suggest
from icdsl.cli import console
from icdsl.cli.parser import Parser

#: Once it has freed a block this large, glibc reuses smaller ones and does not map fresh pages for each (mallopt(3)).
_REUSED_BYTES = 30 * 2**20


class Command(NamedTuple):
    module: str
    function: str
    help: str


COMMANDS = {
    "init": Command("starting", "init", "Write a commented, working spec to start from."),
    "plan": Command("planning", "plan", "Answer every question in a spec."),
    "check": Command("checking", "check", "Report every error in a spec and the files that it names."),
    "verify": Command("verifying", "verify", "Check and simulate a saved, perhaps edited, plan."),
    "compile": Command("compiling", "compile_spec", "Write a spec's graphs (GraphML) and MILPs (LP, MPS)."),
    "export": Command("exporting", "export", "Print a saved plan as another tool reads it."),
    "import": Command("importing", "import_files", "Print a training run, a topology or an inventory as .icn."),
    "calibrate": Command("calibrating", "calibrate", "Fit constants to nccl-tests logs or measured runs."),
    "trust": Command("trusting", "trust", "Make keys, sign a domain's inventory, or resolve an identifier."),
    "show": Command("showing", "show", "List the catalogue, or explain a declaration, kind, field or error code."),
    "fmt": Command("formatting", "fmt", "Put specs in the one style."),
    "lsp": Command("editing", "lsp", "Run the language server for an editor."),
    "completion": Command("completing", "completion", "Print a script that makes Tab work in bash, zsh or fish."),
}


def main() -> NoReturn:
    # No array here is large enough to gain from BLAS's threads, and starting them is slow on a machine of many cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    collect_rarely()
    bytes(_REUSED_BYTES)
    try:
        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        console.say("interrupted")
        console.interrupted.set()
        status = 128 + signal.SIGINT
    if console.interrupted.is_set():
        # All is written. Python would wait for the thread that may still be compiling the simulator.
        os._exit(status)
    # Python would otherwise search every object for cycles as it exits.
    gc.freeze()
    sys.exit(status)


def run(words: Sequence[str]) -> int:
    """Runs one command line. The status is 0 if all is accepted, 1 if some answer is not, and 2 for bad input."""
    try:
        return _dispatch(words)
    except SpecError as error:
        status, diagnostics = console.BAD_INPUT, error.diagnostics
    except MemoryError:
        message, remedy = "there is not enough memory for this spec", "use a smaller cluster, or a machine with more"
        status, diagnostics = console.BAD_INPUT, (Diagnostic("too-large", message, help=remedy),)
    except Exception as error:
        # Python's own status for this is 1, which would read as an answer.
        console.say(traceback.format_exc())
        message, remedy = f"icdsl failed: {error!r}", "please report this, with the spec and the traceback"
        status, diagnostics = console.INTERNAL_ERROR, (Diagnostic("internal-error", message, help=remedy),)
    console.show(diagnostics)
    if "--json" in words:
        with suppress(SpecError):
            console.out_diagnostics(diagnostics)
    return status


def _dispatch(words: Sequence[str]) -> int:
    listing = "\n".join(f"  {name:<10} {command.help}" for name, command in COMMANDS.items())
    parser = Parser("icdsl", f"A language and optimizer for large-model clusters.\n\ncommands:\n{listing}")
    parser.usage = "icdsl [-h] [--version] COMMAND ..."
    parser.add_argument("--version", action="version", version=f"icdsl {__version__}")
    parser.add_argument("line", nargs=REMAINDER, metavar="COMMAND", help="`icdsl COMMAND --help` describes it")
    name, *rest = parser.parse_args(words).line or [None]
    if name == "help":
        return _dispatch([*rest[:1], "--help"] if rest[:1] != ["help"] else ["--help"])
    if name is None:
        console.say(parser.format_help().rstrip())
        return console.BAD_INPUT
    if name not in COMMANDS:
        spec = next((word for word in (name, *rest) if word.endswith(".icn")), None)
        remedy = None if spec == name else suggest(name, COMMANDS)
        remedy = remedy or (spec and f"to answer its questions, run `icdsl plan {spec}`")
        remedy = remedy or f"the commands are {', '.join(COMMANDS)}; see `icdsl --help`"
        raise SpecError(Diagnostic("bad-usage", f"there is no command `{name}`", help=remedy))
    command = COMMANDS[name]
    module = import_module(f"{__name__}.commands.{command.module}")
    parser = Parser(f"icdsl {name}", command.help)
    module.arguments(parser)
    return getattr(module, command.function)(**parser.read(rest)) or 0
