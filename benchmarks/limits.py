"""Each question on a very large cluster, in a process of its own: its CPU time and its peak memory."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

SITE = """
cluster pod {{
  nodes n {{ type = std.dgx_h100, count = {nodes} }}
  fabric {{ shape = "fat_tree" }}
}}
job train {{ model = std.llama3_405b, sequence = 8192, global_batch = {nodes} }}
job work {{ tasks w {{ count = 1000, devices = 8 }} }}
"""
QUESTIONS = {
    "simulate": 'on = pod, collective c { op = "all_reduce", size = 1 GB }',
    "allocate": "jobs = [work], on = [pod]",
    "serve": "model = std.llama3_70b, on = pod, prompt = 1000, output = 100, replicas = 30000",
    "segment": "job = train, on = pod",
}


def measure(kind: str, nodes: int, folder: Path) -> str:
    spec, saved = folder / f"{kind}.icn", folder / f"{kind}.json"
    spec.write_text(f"{SITE.format(nodes=nodes)}{kind} q {{ {QUESTIONS[kind]} }}\n")
    command = [sys.executable, "-m", "icdsl", "plan", str(spec), "--out", str(saved)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    outcome = json.loads(saved.read_text())["answers"]["q"]["status"] if saved.exists() else "failed"
    return f"| `{kind}` | {outcome} | {usage.ru_utime + usage.ru_stime:.0f} s | {usage.ru_maxrss / 2**20:.1f} GiB |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(QUESTIONS), help=", ".join(QUESTIONS))
    parser.add_argument("--nodes", type=int, default=31_250, help="of eight devices each; at most 125000")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        for each in arguments.kinds:
            print(measure(each, arguments.nodes, Path(scratch)), flush=True)
