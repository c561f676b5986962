"""The time and memory of `safedecode audit` on a long log: python -m benchmarks.audit_scale --shared DIR

The log is the public honest and looping replies, one looping in twenty, over and over.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOOPING_EVERY = 20


def write_log(path, data, rows):
    honest, looping = (
        itertools.cycle((data / f"{name}.jsonl").read_bytes().splitlines()) for name in ("honest", "looping")
    )
    with path.open("wb") as file:
        file.writelines(next(honest if at % LOOPING_EVERY else looping) + b"\n" for at in range(rows))


def measure(log, model):
    """The report, the seconds on the clock and of the processors, and the peak megabytes of the largest process."""
    command, start = [sys.executable, "-m", "safedecode", "audit", log, "--model", model, "--json"], time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    report = json.load(process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    megabytes = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return report, time.monotonic() - start, usage.ru_utime + usage.ru_stime, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, required=True, help="the folder that holds data/")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    arguments = parser.parse_args()
    print("| replies | tokens | time | processor time | peak memory |\n|---|---|---|---|---|")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_log(Path(folder, "log.jsonl"), arguments.shared / "data", rows)
            report, clock, processor, megabytes = measure(Path(folder, "log.jsonl"), arguments.model)
        sizes = f"{report['replies']:,} | {report['tokens']:,}"
        print(f"| {sizes} | {clock:.0f} s | {processor:.0f} s | {megabytes:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
