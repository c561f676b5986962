"""How the time and memory of `safedecode batch` grow with the file: python -m benchmarks.batch_scale

The model is tiny and random, so what is measured is the command's own work. Each size runs in a new process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NEW_TOKENS, BATCH_SIZE = 4, 64


def measure(folder, rows):
    """The processor seconds and peak megabytes of one run."""
    source, target = folder / f"{rows}.jsonl", folder / f"{rows}.out.jsonl"
    with source.open("w") as file:
        file.writelines(json.dumps({"id": at, "prompt": f"Describe item {at:06}."}) + "\n" for at in range(rows))
    command = [sys.executable, "-m", "safedecode", "batch", source, "-o", target, "--model", folder / "model"]
    command += ["--max-new-tokens", str(NEW_TOKENS), "--batch-size", str(BATCH_SIZE)]
    process = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    with target.open("rb") as file:
        if status or sum(1 for _ in file) != rows:
            raise SystemExit(f"the run of {rows:,} rows failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="measured beside a tenth of it, and one row")
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own: a child's peak memory starts from that of its parent.
        saving = f"from harness.tiny_model import save_tiny_model; save_tiny_model({str(folder / 'model')!r})"
        subprocess.run([sys.executable, "-c", saving], check=True, capture_output=True)
        print("| rows | processor time | peak memory | resuming when all are done |\n|---|---|---|---|")
        for size in (1, rows // 10, rows):
            seconds, megabytes = measure(folder, size)
            print(f"| {size:,} | {seconds:.1f} s | {megabytes:.0f} MB | {measure(folder, size)[0]:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
