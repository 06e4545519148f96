"""A study on one worker and on two, beside a loop of commands; and its memory as the grid grows.

    python benchmarks/study.py

Run it on a machine with two idle cores.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TRAINING = """
param oversubscription = 1
param speed = 400 Gb/s
node box extends std.dgx_h100 { nics { bandwidth = speed } }
cluster pod {
  nodes dgx { type = box, count = 4 }
  fabric { shape = "leaf_spine", nodes_per_leaf = 2, oversubscription = oversubscription }
}
job train {
  model = std.llama3_8b, sequence = 4096, global_batch = 64
  parallel { tensor = [2, 4], pipeline = [1, 2, 4], context = 1, interleave = 1 }
}
segment split { job = train, on = pod }
study s {
  ask = split
  vary { oversubscription = [1, 2, 4, 8], speed = [SPEEDS] }
  minimize = ["step_time", "network_cost"]
}
""".replace("SPEEDS", ", ".join(f"{16 * step} Gb/s" for step in range(1, 26)))
SMALL = """
param n = 1
param points = 1
place p { loads = [[1, n]], devices = 2 }
study s { ask = p, vary { n = range(1, points + 1) } }
"""
#: Commands of the loop that are timed.
SAMPLED = 4


def run(folder: Path, spec: str, *flags: str) -> tuple[float, float, float, dict]:
    """Seconds, the most MiB of the command and of any worker, and the answers."""
    (folder / "spec.icn").write_text(spec)
    command = [sys.executable, "-m", "icdsl", "plan", "spec.icn", "--out", "out.json", "--store", "store", *flags]
    began, own, worker = time.monotonic(), 0, 0
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                own = max(own, process.memory_info().rss)
                worker = max([worker, *(child.memory_info().rss for child in process.children())])
            time.sleep(0.05)
    assert process.returncode == 0, command
    seconds = time.monotonic() - began
    return seconds, own / 2**20, worker / 2**20, json.loads((folder / "out.json").read_text())["answers"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(folder, TRAINING, "--only", "split")
        speeds = (f"speed={400 * (step + 1) // SAMPLED}Gb/s" for step in range(SAMPLED))
        alone = sum(run(folder, TRAINING, "--only", "split", "--set", speed)[0] for speed in speeds) / SAMPLED
        print(f"100 points, a command for each: {100 * alone:.1f} s (from {SAMPLED} of them)")
        one, *_, first = run(folder, TRAINING, "--only", "s", "--fresh", "--workers", "1")
        print(f"100 points, one worker: {one:.1f} s")
        two, *_, second = run(folder, TRAINING, "--only", "s", "--fresh", "--workers", "2")
        print(f"100 points, two workers: {two:.1f} s, {one / two:.2f} times as fast")
        saved, *_, third = run(folder, TRAINING, "--only", "s")
        print(f"100 points, all saved: {saved:.1f} s; the three answers are the same: {first == second == third}")
        for points in (200, 4000):
            seconds, own, worker, _ = run(folder, SMALL, "--only", "s", "--set", f"points={points}", "--fresh")
            print(f"{points:,} small points: {seconds:.1f} s, command {own:.0f} MiB, worker {worker:.0f} MiB")


if __name__ == "__main__":
    main()
