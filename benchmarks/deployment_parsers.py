"""Gives each command on standard input to its program's own parser. `deployments.py` runs this beside the engines."""

import json
import os
import sys
from argparse import ArgumentParser
from collections import Counter
from functools import cache
from importlib import import_module

#: The module and the class of each of Dynamo's own groups of arguments.
DYNAMO = {
    "dynamo.frontend": ("dynamo.frontend.frontend_args", "FrontendArgGroup"),
    "dynamo.vllm": ("dynamo.vllm.backend_args", "DynamoVllmArgGroup"),
}


@cache
def parser_of(program: str) -> ArgumentParser:
    parser = ArgumentParser(program, allow_abbrev=False)
    if program in ("vllm", "dynamo.vllm"):
        parser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser(program, allow_abbrev=False)
    if program == "vllm":
        import_module("vllm.entrypoints.common.cli_args").make_arg_parser(parser)
    elif program == "dynamo.vllm":
        import_module("vllm.engine.arg_utils").AsyncEngineArgs.add_cli_args(parser)
    elif program in ("sglang.launch_server", "dynamo.sglang"):
        import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    elif "router" in program:
        package = program.replace("-", "_").partition(".")[0]
        import_module(f"{package}.router_args").RouterArgs.add_cli_args(parser)
    if program in DYNAMO:
        module, group = DYNAMO[program]
        getattr(import_module(module), group)().add_arguments(parser)
    return parser


if __name__ == "__main__":
    # vLLM's parser asks for the device, and there may be no GPU.
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    counts = Counter[str]()
    for words in json.load(sys.stdin):
        program, *arguments = words[2:] if words[0] == "python3" else words
        parser_of(program).parse_args(arguments[1:] if program == "vllm" else arguments)
        counts[program] += 1
    print(*(f"{count:4} commands of {program} accepted" for program, count in counts.items()), sep="\n")
