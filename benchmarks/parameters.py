"""Parameter counts of every architecture that icdsl reads, beside those of the model that transformers builds.

    pip install torch transformers
    python benchmarks/parameters.py [CONFIG.json ...]

For the configs that NVIDIA's aiconfigurator ships, `pip download --no-deps aiconfigurator-core==0.12.0`, unzip the
wheel and name `model_configs/*_config.json`. Those that either side refuses are listed.

Each family is tried with transformers' default config, with each of its flags turned over, and with each key left out.
Models are built on torch's meta device, so no weights are needed. Exits with 1 if icdsl accepts a config and counts it
differently.
"""

import argparse
import importlib
import json
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from icdsl import SpecError
from icdsl.model.transformer import operators
from icdsl.readers.models.hf_families import FAMILIES
from icdsl.readers.models.transformer import read_model
from icdsl.spec import Model

Config = dict[str, Any]
#: Enough for the first dense layers of any family, and for a period of its pattern of layers.
LAYERS = 6
#: For defaults that describe no model: they leave out a count, or their heads do not divide the width.
FILLED = {"num_experts_per_tok": 2, "head_dim": 128, "num_key_value_heads": 2}
#: What makes a family's default config one that we read, or one with each kind of layer.
GIVEN: dict[str, Config] = {
    "bamba": {"attn_layer_indices": [2]},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1},
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 512,
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 3},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 3},
}
#: Families that transformers builds with another's code.
BUILT_AS = {
    "deepseek_ref": "deepseek_v4",
    "kimi_k2": "deepseek_v3",
    "mimo": "qwen2",
    "minimax_m3": "minimax_m3_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "step3p7": "step3p5",
}


def theirs(outer: Config) -> int:
    values = {key: outer[key] for key in outer.keys() & {"tie_word_embeddings"}} | outer.get("text_config", outer)
    name = values.get("model_type", f"{outer['model_type']}_text")
    name = BUILT_AS.get(name, name)
    config = transformers.CONFIG_MAPPING[name].from_dict({**values, "model_type": name})
    head = 0
    with torch.device("meta"):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(config)
        else:
            # Only the multimodal model has a head.
            module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
            model = getattr(module, type(config).__name__.replace("Config", "Model"))(config)
            head = config.vocab_size * config.hidden_size * (not values.get("tie_word_embeddings"))
    # The router's bias is in the checkpoint and in published counts, but is kept as a buffer: no gradient trains it.
    biases = [buffer for key, buffer in model.named_buffers() if key.endswith("e_score_correction_bias")]
    return head + sum(tensor.numel() for tensor in (*model.parameters(), *biases))


def ours(values: Config) -> int:
    with TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(values))
        return sum(operator.parameters for operator in operators(read_model(Model(config=path))).values())


def variations(family: str) -> Iterator[tuple[str, Config]]:
    name = BUILT_AS.get(family, family)
    config = transformers.CONFIG_MAPPING[name](num_hidden_layers=LAYERS, **GIVEN.get(name, {}))
    values = json.loads(config.to_json_string(use_diff=False)) | {"model_type": family}
    # Its infinity is written in a form that only transformers' reader of files takes.
    values.pop("time_step_limit", None)
    values |= {key: value for key, value in FILLED.items() if values.get(key, 0) is None}
    derived = not {"head_dim", "kv_lora_rank"} & values.keys()
    if derived and values.get("hidden_size", 0) % values.get("num_attention_heads", 1):
        values["head_dim"] = FILLED["head_dim"]
    yield "defaults", values
    for key, value in values.items():
        if isinstance(value, bool):
            yield f"{key} = {not value}", values | {key: not value}
        if isinstance(value, int):
            yield f"no {key}", {other: each for other, each in values.items() if other != key}


def compare(label: str, values: Config) -> str:
    try:
        count = ours(values)
    except SpecError as error:
        if label.endswith(("defaults", ".json")):
            lacking = "" if values.get("model_type") in transformers.CONFIG_MAPPING else "; transformers lacks it too"
            reason = next(each.message for each in error.diagnostics if each.severity == "error")
            print(f"{label}: {reason}{lacking}")
        return "refused by icdsl"
    try:
        peer = theirs(values)
    except Exception as error:  # transformers has no one class of error for a config that it cannot build.
        if label.endswith(("defaults", ".json")):
            print(f"{label}: transformers raises {error!r:.200}")
        return "refused by transformers"
    if count != peer:
        print(f"{label}: icdsl {count:,}, transformers {peer:,}")
    return "equal" if count == peer else "different"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", type=Path, help="files to compare in place of the families")
    parser.add_argument("--family", action="append", choices=sorted(FAMILIES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    cases = [(path.name, json.loads(path.read_text())) for path in options.configs] or [
        (f"{family}, {change}", values)
        for family in options.family or FAMILIES
        for change, values in variations(family)
    ]
    tally = Counter(compare(label, values) for label, values in cases)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{count} {word}" for word, count in tally.items()))
    return int(tally["different"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
