"""Run as `python -m benchmarks.gguf quality|reasoning|server MODEL.gguf [--shared DIR]`, or with `soak`."""

import argparse
from pathlib import Path

from benchmarks.gguf import quality, server

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["quality", "reasoning", "server", "soak"])
parser.add_argument("model", type=Path, nargs="?")
parser.add_argument("--shared", type=Path, default=Path("../shared"))
parser.add_argument("--only", nargs="+", help="for quality and reasoning: run these methods alone")
parser.add_argument("--llama-server", default="llama-server", help="for server: the peer's program")
arguments = parser.parse_args()

if arguments.part == "quality":
    quality.report(arguments.model, arguments.shared, arguments.only)
elif arguments.part == "reasoning":
    quality.report_reasoning(arguments.model, arguments.only)
elif arguments.part == "soak":
    server.report_soak()
else:
    server.report(arguments.model, arguments.shared, arguments.llama_server)
