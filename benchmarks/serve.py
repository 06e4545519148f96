"""The time and memory of `icdsl plan` on `serve` questions, each as a whole process.

    python benchmarks/serve.py [SPEC QUESTION]...

With specs of your own, it times only those.
The targets are 10 s for the example, 30 s for DeepSeek-V3 on 256 GPUs, and 2 GB.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[1] / "specs/serving.icn"
LARGE = """
cluster rails { nodes dgx { type = std.dgx_h200, count = 32 }, fabric { shape = "rail_optimized" } }
cluster thin {
  nodes dgx { type = std.dgx_h100, count = 32 }
  fabric { shape = "leaf_spine", nodes_per_leaf = 4, oversubscription = 4, routing = "ecmp" }
}
cluster hall { nodes dgx { type = std.dgx_h100, count = 512 }, fabric { shape = "fat_tree" } }
serve deepseek_256_h200 {
  model = std.deepseek_v3, precision = "fp8", on = rails, prompt = 4000, output = 1000
  require first: first_token_time <= 2 s
  require pace: token_time <= 50 ms
}
serve deepseek_256_h100_ecmp extends deepseek_256_h200 { on = thin }
serve llama405b_4096_h100 extends deepseek_256_h200 { model = std.llama3_405b, on = hall }
"""


def whole_process(spec: Path, name: str) -> str:
    began, command = time.perf_counter(), [sys.executable, "-m", "icdsl", "plan", str(spec), "--json", "--only", name]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert child.stdout
    answer = json.load(child.stdout)["answers"][name]
    usage = os.wait4(child.pid, 0)[2]
    spent = f"{time.perf_counter() - began:6.1f} {usage.ru_utime + usage.ru_stime:6.1f} {usage.ru_maxrss / 1024:5.0f}"
    if not (objective := answer["objective"]):
        return f"{name:24} {spent}  {answer['status']}"
    baseline = f"{answer['baseline']['value']:9,.0f}" if answer["baseline"] else f"{'-':>9}"
    return f"{name:24} {spent} {objective['gap']:6.2%} {objective['value']:9,.0f} {baseline}  {objective['metric']}"


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        large = Path(folder, "large.icn")
        large.write_text(LARGE, encoding="utf-8")
        usual = [(EXAMPLE, name) for name in ("assistant", "together", "cheapest")]
        usual += [(large, line.split()[1]) for line in LARGE.splitlines() if line.startswith("serve ")]
        print(f"{'question':24} wall s  CPU s   MiB    gap      plan  baseline")
        for spec, name in list(zip(map(Path, arguments[::2]), arguments[1::2], strict=True)) or usual:
            print(whole_process(spec, name), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
