"""The Bash that each node runs: it writes the trainer's configuration, sets the environment and starts torchrun.

The scheduler's part sets MASTER_ADDR, and NODE_NAME if the nodes are named or else NODE_RANK.
"""

import math
import shlex
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from icdsl.answer import Answer
from icdsl.base.diagnostics import SpecError
from icdsl.cost.training.split import HYBRIDEP
from icdsl.exports.training import deepspeed, megatron, megatron_bridge, torch, torchtitan
from icdsl.exports.training.launch import Launch
from icdsl.exports.training.nodes import Nodes

PORT = 29500
_TOKENIZER = {"TOKENIZER": "the folder of a Hugging Face tokenizer", "OUTPUT": "a folder that all nodes share"}
_PREPROCESSED = {"DATA": "the prefix of the .bin and .idx of a data set", **_TOKENIZER}
_OWN_SCRIPT = {"SCRIPT": "your training script"}
_PRETRAIN_GPT = """"$MEGATRON/pretrain_gpt.py" "${MEGATRON_ARGS[@]}" \\
  --data-path "$DATA" --split 1,0,0 --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER" \\
  --save "$OUTPUT/checkpoints" --load "$OUTPUT/checkpoints" --save-interval %d --log-interval 10 --log-throughput \\
  --train-iters "${STEPS:-1000}" --lr 3e-4 --eval-interval "${STEPS:-1000}" --eval-iters 0"""
#: Steps between checkpoints, for a question with no `reliability`.
_USUAL_SAVE_INTERVAL = 500


class Trainer(NamedTuple):
    name: str
    #: The variables that the user fills in, and what each is.
    paths: dict[str, str]
    setup: str
    #: The arguments of torchrun that follow its own.
    command: str


def trainer(answer: Answer, launch: Launch) -> Trainer:
    """That of the job's software. A Megatron plan that only Megatron Bridge can run gets that."""
    if launch.framework == "torchtitan":
        setup = _saved("recipe.py", torchtitan.write(answer)) + 'export PYTHONPATH="$folder${PYTHONPATH:+:$PYTHONPATH}"'
        paths = {"DATA": "a glob of JSON Lines files with a text field", **_TOKENIZER}
        paths |= {"PRETRAINED": "the base model's Hugging Face folder"} if launch.tuning.rank else {}
        return Trainer("torchtitan", paths, setup, "-m torchtitan.train --module recipe --config planned")
    if launch.framework == "deepspeed":
        setup = _saved("config.json", deepspeed.write(answer))
        return Trainer("DeepSpeed", _OWN_SCRIPT, setup, '"$SCRIPT" --deepspeed_config "$folder/config.json"')
    if launch.framework == "torch":
        setup = _saved("plan.json", torch.write(answer))
        return Trainer("PyTorch", _OWN_SCRIPT, setup, '"$SCRIPT" --plan "$folder/plan.json"')
    try:
        paths = {"MEGATRON": "a checkout of Megatron-LM", **_PREPROCESSED}
        return Trainer("Megatron-LM", paths, megatron.write(answer), _PRETRAIN_GPT % _save_interval(answer))
    except SpecError:
        setup = _saved("pretrain.py", megatron_bridge.write(answer))
        base = {"PRETRAINED": "the base model's Megatron checkpoint"} if launch.tuning.rank else {}
        return Trainer("Megatron Bridge", _PREPROCESSED | base, setup, '"$folder/pretrain.py"')


def _save_interval(answer: Answer) -> int:
    """The steps between checkpoints that the answer's `goodput` assumes."""
    interval, step = answer.metrics.get("checkpoint_interval", 0), answer.metrics.get("step_time", 0)
    return round(interval / step) if 0 < step <= interval < math.inf else _USUAL_SAVE_INTERVAL


def script(launch: Launch, nodes: Nodes, trainer: Trainer) -> str:
    """torchrun's static rendezvous numbers the ranks by `--node-rank`. Its elastic one would sort the nodes itself."""
    lines, counts = ["set -eu"], list(nodes.slots.values())
    if nodes.named:
        lines += [
            _array("nodes", list(nodes.slots)),
            'for i in "${!nodes[@]}"; do if [[ ${nodes[i]} == "$NODE_NAME" ]]; then NODE_RANK=$i; fi; done',
            ': "${NODE_RANK:?the plan has no node named $NODE_NAME}"',
        ]
    ranks = str(nodes.devices)
    if len(set(counts)) > 1:
        lines.append(_array("ranks", counts))
        ranks = '"${ranks[NODE_RANK]}"'
    lines += [f"export {name}={value}" for name, value in _environment(launch, nodes)]
    lines += [
        trainer.setup.rstrip("\n"),
        f'exec torchrun --nnodes {len(counts)} --nproc-per-node {ranks} --node-rank "$NODE_RANK" \\',
        f'  --master-addr "$MASTER_ADDR" --master-port "${{MASTER_PORT:-{PORT}}}" {trainer.command} "$@"',
    ]
    return "\n".join(lines) + "\n"


def _environment(launch: Launch, nodes: Nodes) -> Iterator[tuple[str, int]]:
    if nodes.racked:
        yield "NCCL_MNNVL_ENABLE", 1
    if launch.dispatcher == HYBRIDEP:
        domain = math.gcd(*nodes.segments) * nodes.devices if nodes.racked else nodes.devices
        yield "USE_MNNVL", int(nodes.racked)
        yield "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", math.gcd(launch.expert * launch.expert_tensor, domain)


def _saved(name: str, text: str) -> str:
    """Into a folder of the node's own, so that the nodes need share none."""
    return f"folder=$(mktemp -d)\ncat > \"$folder/{name}\" <<'END_OF_CONFIG'\n{text}END_OF_CONFIG\n"


def _array(name: str, values: list[str] | list[int]) -> str:
    text = f"{name}=({shlex.join(map(str, values))})"
    return textwrap.fill(text, 120, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
