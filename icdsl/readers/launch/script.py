"""A launch script's settings: the flags of its training command, and the ranks that its launcher starts."""

import re
from pathlib import Path

from icdsl.base.diagnostics import Span
from icdsl.readers.launch.settings import Setting, Settings
from icdsl.readers.launch.shell import FLAG, Call, Shell, by_flag, with_arguments
from icdsl.readers.launch.shell_words import COMPUTED, UNKNOWN, Variables

#: What shows that a command trains a model.
TRAINS = re.compile(
    r"--(?:num.layers|hidden.size|(?:micro|global).batch.size|tensor.model.parallel.size|deepspeed|job\.config.file"
    r"|per.device.train.batch.size|(?:parallelism|training)\.\w)|torchtitan[./]train|run_train\.sh"
)
_PROGRAM = re.compile(r"\.py$|^examples\.|^torchtitan\.train$|run_train\.sh$")
_HEADER = re.compile(r"^[ \t]*#SBATCH[ \t]+([^#\n]*)", re.M)
_SHORT = {"-N": "--nodes", "-n": "--ntasks", "-np": "--ntasks", "-G": "--gpus", "-C": "--constraint"}
#: By torchrun, DeepSpeed, Accelerate, and Slurm or MPI.
_NODES = ("nnodes", "num_nodes", "num_machines", "nodes")
_PER_NODE = ("nproc_per_node", "num_gpus", "gpus_per_node", "gres", "ntasks_per_node")
_RANKS = ("num_processes", "gpus", "ntasks")
#: The variables that Slurm sets from each.
_SLURM = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "ntasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "ntasks_per_node": ("SLURM_NTASKS_PER_NODE",),
    "gpus_per_node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
    "gres": ("SLURM_GPUS_ON_NODE",),
}
#: What torchtitan's `run_train.sh` takes from its environment.
_RUN_TRAIN = {"NGPU": "nproc_per_node", "CONFIG_FILE": "job.config_file", "MODULE": "module", "CONFIG": "config"}
_EXPORTED_RANKS = re.compile(r"^# Start (\d+) ranks", re.M)


def read_script(path: Path, text: str) -> tuple[Settings, Shell]:
    """The launcher's figures are under `launch.`: `nodes`, `per_node`, `ranks` and `gpu`."""
    launcher, settings = Settings(), Settings()
    for header in _HEADER.finditer(text):
        _add_flags(launcher, _long(header[1].split()), {}, Span.at(str(path), text, header.start(1)))
    shell = Shell(path, text, with_arguments(_slurm_variables(launcher), []))
    shell.follow()
    call = _launch(shell, settings)
    start = next((index + 1 for index, word in enumerate(call.words) if _PROGRAM.search(word)), 0)
    if start and call.words[start - 1].endswith("run_train.sh"):
        for variable, name in _RUN_TRAIN.items():
            if value := shell.variables.get(variable):
                (launcher if variable == "NGPU" else settings).add(name, value[0], call.span)
    _add_flags(launcher, _long(call.words[:start] or call.words), shell.flags, call.span)
    _add_flags(settings, call.words[start:], shell.flags, call.span)
    settings.add("launch.program", call.words[start - 1] if start else "", call.span)
    _add_ranks(settings, launcher)
    if exported := _EXPORTED_RANKS.search(text):
        settings.add("launch.ranks", exported[1], Span.at(str(path), text, exported.start(1)))
    for flag in sorted((shell.undecided & shell.flags.keys()) - by_flag(call.words).keys()):
        settings.add(f"undecided.{flag[2:]}", "", shell.flags[flag])
    for span in shell.absent:
        settings.warn(span, "the file that is sourced here is not beside the script, so what it sets is not known")
    return settings, shell


def _launch(shell: Shell, settings: Settings) -> Call:
    """The first command that trains; or else the flags that the file lists, or keeps in variables."""
    launches = [call for call in shell.calls if not FLAG.match(call.words[0]) and any(map(TRAINS.search, call.words))]
    loose = [call for call in shell.calls if FLAG.match(call.words[0])]
    if not launches:
        values = [" ".join(value).split() for name, value in shell.variables.items() if name.isidentifier()]
        lists = [call.words for call in loose] or [value for value in values if any(map(FLAG.match, value))]
        return Call([word for words in lists for word in words], Span(str(shell.path)))
    first = launches[0]
    if other := next((call for call in launches if _flags(call) != _flags(first)), None):
        settings.warn(
            other.span, f"the script starts other runs too: only the first, of line {first.span.line}, is read"
        )
    for call in loose:
        settings.warn(call.span, f"`{call.words[0]}` is not passed on, since the command before it has ended")
    for before, word in zip(first.words, first.words[1:], strict=False):
        if (unset := UNKNOWN.fullmatch(word)) and (
            re.search("ARGS|OPT|FLAGS|PARAMS", unset[1], re.I) or (word == COMPUTED and not before.startswith("-"))
        ):
            source = f"`${unset[1]}`, which is set outside the script" if unset[1] else "a command"
            settings.warn(first.span, f"further flags may come from {source}")
    return first


def _flags(call: Call) -> list[str]:
    return call.words[next((index for index, word in enumerate(call.words) if _PROGRAM.search(word)), 0) :]


def _long(words: list[str]) -> list[str]:
    spaced = (part for word in words for part in re.sub(r"^(-[NnG])(\d)", r"\1 \2", word).split(" "))
    return [_SHORT.get(word, word) for word in spaced]


def _add_flags(settings: Settings, words: list[str], spans: dict[str, Span], otherwise: Span) -> None:
    spelt = [re.sub(r"^(activation.checkpoint):(?=[\w-]+$)", r"--\1.mode=", word) for word in words]
    for label, values in list(by_flag(spelt).items())[1:]:
        settings.add(label, " ".join(values).strip(), spans.get(label, otherwise))


def _figure(setting: Setting) -> str:
    """Of `8`, or of Slurm's `gpu:h100:8`. A range of nodes, or torchrun's `auto`, is settled when the job starts."""
    first = "".join(setting.text.split()[:1])
    found = re.fullmatch(r"(?:[A-Za-z][\w.-]*:)*(\d+)|(\d+)[-:]\2", first)
    return found[1] or found[2] if found else first if UNKNOWN.search(first) else COMPUTED


def _slurm_variables(launcher: Settings) -> Variables:
    given = {name: _figure(setting) for name in _SLURM if (setting := launcher.get(name))}
    if (nodes := given.get("nodes", "")).isdigit() and (tasks := given.get("ntasks_per_node", "")).isdigit():
        given.setdefault("ntasks", str(int(nodes[:9]) * int(tasks[:9])))
    return {variable: [value] for name, value in given.items() for variable in _SLURM[name]}


def _add_ranks(settings: Settings, launcher: Settings) -> None:
    """The launcher's own flags come before Slurm's, unless only Slurm's are known."""
    for key, names in {"nodes": _NODES, "per_node": _PER_NODE, "ranks": _RANKS}.items():
        given = [each for name in names if (each := launcher.get(name))]
        if setting := next((each for each in given if _figure(each).isdigit()), given[0] if given else None):
            settings.found[f"launch.{key}"] = Setting(setting.label, _figure(setting), setting.span)
    if (own := launcher.get(*_PER_NODE[:2])) and not launcher.get("hostfile"):
        # Slurm's tasks are then the launchers, and one launcher with no count of nodes runs alone.
        settings.found.pop("launch.ranks", None)
        settings.found.setdefault("launch.nodes", Setting(own.label, "1", own.span))
    asked = (launcher.get(name) for name in ("gres", "gpus_per_node", "gpus", "constraint"))
    if named := [each for each in asked if each and not re.fullmatch(r"(gpu:)?\d*", each.text)]:
        settings.add("launch.gpu", " ".join(each.text for each in named), named[0].span)
