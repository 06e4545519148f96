"""How long `icdsl lsp` takes to answer, over standard input and output, on a spec of 1,000 lines. The target is 100 ms.

    python benchmarks/editor.py [--lines N]

Every request is on text that the server has not seen, and each edit moves all the lines below it. The peer is
`icdsl.loads`, which parses and checks the whole text. `icdsl --help` is timed beside a bare Python.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import icdsl

SPECS = Path(__file__).resolve().parents[1] / "specs"
URI = (SPECS / "benchmark.icn").as_uri()
CLUSTER = "cluster c { nodes n { type = std.dgx_h100, count = 2 } }\n"
DOCUMENT = {"textDocument": {"uri": URI}}


def large_spec(lines: int) -> str:
    """Copies of five examples, each under names of its own."""
    examples = [
        (SPECS / f"{name}.icn").read_text("utf-8") for name in ["llama8b", "contention", "allocate", "experts", "vgg"]
    ]
    text, copy = "", 0
    while text.count("\n") < lines:
        example = examples[copy % len(examples)]
        names = "|".join(re.findall(r"(?m)^\w+ (\w+)", example))
        places = rf"(?m)(^\w+ |extends |[=*] |\[|, )({names})\b(?=[,\]]| }}|$| [^=])"
        text += re.sub(rf"(?m)^param ({names}) ", rf"param \1_{copy} ", re.sub(places, rf"\1\2_{copy}", example))
        copy += 1
    return text


class Server:
    """A bare client, so that the times are the server's."""

    def __init__(self) -> None:
        command = [sys.executable, "-m", "icdsl", "lsp"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.version = 0
        self.ask("initialize", {"capabilities": {}})

    def tell(self, method: str, params: Any, **more: Any) -> None:
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **more}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def until(self, wanted: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
        while True:
            headers = b"".join(iter(self.process.stdout.readline, b"\r\n"))
            message = json.loads(self.process.stdout.read(int(re.search(rb"Length: (\d+)", headers)[1])))
            if wanted(message):
                return message

    def ask(self, method: str, params: Any) -> Any:
        self.tell(method, params, id=0)
        return self.until(lambda message: "id" in message)["result"]

    def change(self, text: str) -> None:
        self.version += 1
        document = {"uri": URI, "version": self.version}
        self.tell("textDocument/didChange", {"textDocument": document, "contentChanges": [{"text": text}]})

    def diagnostics(self) -> list[str]:
        found = self.until(lambda message: message.get("params", {}).get("version") == self.version)
        return [each["code"] for each in found["params"]["diagnostics"] if each["severity"] == 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=10)
    options = parser.parse_args()
    text, times = large_spec(options.lines), defaultdict(list)

    def timed(name: str, action: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = action(*arguments)
        times[name].append(time.perf_counter() - began)
        return result

    def edited(new: str) -> list[str]:
        server.change(new)
        return server.diagnostics()

    def asked(method: str, new: str, line: int, column: int) -> Any:
        server.change(new)
        return server.ask(f"textDocument/{method}", DOCUMENT | {"position": {"line": line, "character": column}})

    server = timed("starting the server", Server)
    server.tell("textDocument/didOpen", {"textDocument": {"uri": URI, "languageId": "icn", "version": 0, "text": text}})
    assert timed("opening the spec, with every check", server.diagnostics) == []
    for run in range(options.runs):
        top = "\n" * run
        assert timed("diagnostics", edited, f"{top}node x {{ cpu = 1 }}\n{text}") == ["unknown-field"]
        assert timed("diagnostics, a brace open", edited, f"{top}node x {{\n{text}") == ["unclosed-bracket"]
        used = re.sub(r"(param nodes_0 = )4", rf"\g<1>{2 ** (run % 4)}", text)
        assert timed("diagnostics, a param changed", edited, used) == []
        for method, column in (("completion", 22), ("hover", 24), ("definition", 24)):
            new = f"{top}node x {{ device = std.h100 # {method}\n{text}"
            assert timed(f"an edit and its {method}", asked, method, new, run, column)
            edited(text)
        edited(top + text.replace(" = ", "="))
        request = DOCUMENT | {"options": {"tabSize": 2, "insertSpaces": True}}
        assert timed("formatting, every line changed", server.ask, "textDocument/formatting", request)
        edited(text)
        timed("peer: reading the whole text", lambda: icdsl.loads(text, folder=SPECS))
    for run in range(options.runs):
        flows = (
            f'  flow f{n} {{ from = "n-0/0", to = "n-1/0", size = {n + run + 1} MB }}\n' for n in range(options.lines)
        )
        assert not timed(
            "diagnostics, all one declaration", edited, f"{CLUSTER}simulate s {{ on = c\n{''.join(flows)}}}"
        )
    server.ask("shutdown", None)
    server.tell("exit", None)
    server.process.wait()
    for _ in range(options.runs):
        for name, words in (("icdsl --help", ["-m", "icdsl", "--help"]), ("peer: python -c pass", ["-c", "pass"])):
            timed(name, subprocess.check_output, [sys.executable, *words])
    print(f"{text.count(chr(10)):,} lines".ljust(36), f"{'median':>9}{'worst':>10}")
    for name, seconds in times.items():
        print(f"{name:<36} {statistics.median(seconds) * 1e3:>6.0f} ms{max(seconds) * 1e3:>7.0f} ms")


if __name__ == "__main__":
    main()
