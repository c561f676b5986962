"""Run as `python -m benchmarks.vllm [--shared DIR] [--only rows|overlap] [--device cuda]`."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.vllm import overlap, rows
from harness.vllm_engine import Engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shared", type=Path, default=Path("../shared"))
parser.add_argument("--only", choices=["rows", "overlap"])
parser.add_argument("--rows", type=int, default=256)
parser.add_argument("--device", default="cpu")
parser.add_argument("--earlier", default="c960625", help="the commit to compare with, or a `git archive` of it")
arguments = parser.parse_args()

torch.set_num_threads(1)
logging.getLogger("vllm.safedecode").addFilter(lambda record: "loop guard" not in record.msg)
tokenizer = AutoTokenizer.from_pretrained(arguments.shared / "tokenizers/qwen")
began = time.thread_time()
Engine(tokenizer)
print(f"{arguments.rows} rows of {len(tokenizer):,} scores; start-up tables took {time.thread_time() - began:.1f} s")
setting = tokenizer, arguments.shared, arguments.rows, arguments.device
if arguments.only != "overlap":
    with tempfile.TemporaryDirectory() as folder:
        rows.report(*setting, rows.load_earlier(arguments.earlier, Path(folder)))
if arguments.only != "rows":
    overlap.report(*setting)
