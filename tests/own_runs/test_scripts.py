"""A launch script is followed as Bash would, and never run."""

import shutil
import subprocess

import pytest

from icdsl.base.diagnostics import SpecError
from icdsl.readers.launch.script import read_script

#: Each leaves 8 in TP.
FOLLOWED = [
    "A=2; TP=$((A * (1 + $A) + 7 / 3))",
    'TP=${UNSET:-${ALSO_UNSET:-"8"}}',
    ": ${TP:=8}",
    "X=(2 4); X+=(8); TP=${X[2]}",
    "X=(a b c d e f g h); TP=${#X[@]}",
    "SIZE=8b; TP=${SIZE%b}",
    'S=70b; if [ "$S" = 8b ]; then TP=1; elif [[ $S == 7* && -z $UNSET ]]; then TP=8; else TP=2; fi',
    "S=70b; case $S in 8b|13b) TP=1;; 70b) TP=8;; *) exit 1;; esac",
    "TP=1; for i in a b c; do ((TP *= 2)); done",
    "pick() { local n=$1; TP=$n; }; pick 8",
    "N=2; TP=1; [ $N -gt 1 ] && TP=8 || TP=4",
    "TP=8 # TP=2\nwhile [[ $# -gt 0 ]]; do TP=$1; shift; done",
    "export TP=\\\n8",
]
LAUNCHES = [
    "torchrun --nproc-per-node=4 --nnodes 2 pretrain_gpt.py $ARGS",
    'CMD="python pretrain_gpt.py $ARGS"; srun -N2 --ntasks-per-node 4 bash -c "cd /x; $CMD" 2>&1 | tee log',
    'CMD="deepspeed --num_nodes 2 --num_gpus 4 pretrain_gpt.py $ARGS"; echo $CMD; eval $CMD',
    "sbatch <<END\n#SBATCH -N 2\n#SBATCH --gres=gpu:h100:4\nsrun python pretrain_gpt.py $ARGS\nEND",
]


def read(tmp_path, text):
    settings, _ = read_script(tmp_path / "train.sh", text)
    return settings


@pytest.mark.parametrize("lines", FOLLOWED)
def test_values_are_those_of_bash(tmp_path, lines):
    assert read(tmp_path, f"{lines}\npython x.py --num-layers $TP").count("num_layers") == 8
    if bash := shutil.which("bash"):
        assert subprocess.check_output([bash, "-c", f"{lines}\necho $TP"], text=True, env={}) == "8\n"


@pytest.mark.parametrize("launch", LAUNCHES)
def test_launchers(tmp_path, launch):
    found = read(tmp_path, f'ARGS="--bf16 \\\n  --num-layers 8"\n{launch}\n')
    assert [found.count(name) for name in ("launch.nodes", "launch.per_node", "num_layers")] == [2, 4, 8]
    assert found.get("num_layers").span.line == 2


@pytest.mark.parametrize(
    "lines", ["TP=$(touch ran; echo 8)", "N=`touch ran`; TP=$((N * 2))", "TP=1; [ -f x ] && TP=2", "TP=$1", "read TP"]
)
def test_what_only_running_would_tell_is_not_known(tmp_path, monkeypatch, lines):
    monkeypatch.chdir(tmp_path)
    assert read(tmp_path, f"{lines}\npython x.py --num-layers $TP").count("num_layers").unknown
    assert not list(tmp_path.iterdir())


def test_a_file_beside_the_script_is_sourced(tmp_path):
    (tmp_path / "model.sh").write_text("\nMODEL='--num-layers 8'\n")
    found = read(tmp_path, 'source "$(dirname "$0")/model.sh"\n. other.sh\npython x.py $MODEL $EXTRA_ARGS')
    span = found.get("num_layers").span
    assert (span.file, span.line) == (str(tmp_path / "model.sh"), 2)
    assert sorted(each.span.line for each in found.warnings) == [2, 3]


def test_flags_after_a_broken_continuation_are_not_passed(tmp_path):
    found = read(tmp_path, "python x.py --num-layers 8 \\\n  # --fp16 \\\n  --bf16\n")
    assert not found.flag("bf16") and [each.span.line for each in found.warnings] == [3]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('A="open\npython x.py', "bad-run"),
        ("if true; then A=1\n", "bad-run"),
        ("A=x\n" + "A=$A$A\n" * 40, "too-large"),
        ("f() { f; f; }; f", "too-large"),
        ("A='1 2 3 4 5 6 7 8 9'; " + "for a in $A; do " * 12 + "B=1" + "; done" * 12, "too-large"),
    ],
    ids=range(5),
)
def test_refusals(tmp_path, monkeypatch, text, code):
    monkeypatch.setattr("icdsl.readers.launch.shell.MOST_WORK", 500_000)
    with pytest.raises(SpecError) as error:
        read(tmp_path, text)
    assert error.value.diagnostics[0].code == code


@pytest.mark.parametrize(("asked", "gpu"), [("--gpus-per-node=8", None), ("--gres=gpu:h100:8", "gpu:h100:8")])
def test_a_count_of_gpus_names_no_type(tmp_path, asked, gpu):
    found = read(tmp_path, f"#SBATCH {asked}\nsrun python x.py --num-layers 8").get("launch.gpu")
    assert (found and found.text) == gpu
