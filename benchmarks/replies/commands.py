"""Whole commands on a GGUF, from their start to their exit, beside a script on llama-cpp-python that does the same."""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from harness.replay import read_rows

ROUNDS = 3
_PEER = """
import json, sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=8192, n_threads=1, n_threads_batch=1, flash_attn=True, verbose=False)
for row in map(json.loads, open(sys.argv[2])):
    schema = row.get("schema") and {"type": "json_object", "schema": row["schema"]}
    messages = [{"role": "user", "content": row["prompt"]}]
    print(model.create_chat_completion(messages, temperature=0, max_tokens=int(sys.argv[3]), response_format=schema))
"""


class Job(NamedTuple):
    rows: list[dict[str, Any]]
    budget: int


def jobs(shared: Path) -> dict[str, Job]:
    documents = read_rows(shared / "data/documents.jsonl")[1::2]
    rows = [{"prompt": each["prompt"], "schema": each["schema"]} for each in documents]
    receipts = [each for each in documents if each["source"] == "receipts"][:10]
    pile = "\n\n".join(each["text"] for each in receipts)
    long_row = {"prompt": f"{pile}\n\nExtract company, date, total from the last receipt as JSON."}
    return {
        "the first token": Job([{"prompt": "Hi"}], 1),
        "one document": Job(rows[:1], 200),
        "ten receipts in one prompt": Job([long_row | {"schema": receipts[0]["schema"]}], 200),
        "a batch of 20 documents": Job(rows[:20], 200),
    }


def our_command(model: str, job: Job, rows_file: Path) -> list[str]:
    command = [sys.executable, "-m", "safedecode"]
    flags = ["--model", model, "--threads", "1", "--max-new-tokens", str(job.budget)]
    if len(job.rows) > 1:
        return [*command, "batch", str(rows_file), "-o", str(rows_file.with_name("out.jsonl")), "--overwrite", *flags]
    (row,) = job.rows
    if "schema" in row:
        flags += ["--schema", json.dumps(row["schema"])]
    return [*command, "generate", row["prompt"], *flags]


def processor_seconds(command: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def report(model: str, shared: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows_file = Path(folder) / "rows.jsonl"
        for name, job in jobs(shared).items():
            rows_file.write_text("".join(json.dumps(row) + "\n" for row in job.rows))
            peer_command = [sys.executable, "-c", _PEER, model, str(rows_file), str(job.budget)]
            our_times = []
            peer_times = []
            for _ in range(ROUNDS):
                our_times.append(processor_seconds(our_command(model, job, rows_file)))
                peer_times.append(processor_seconds(peer_command))
            ours = statistics.median(our_times)
            peer = statistics.median(peer_times)
            print(
                f"{name}: ours {ours:.2f} s, the peer {peer:.2f} s, the peer's over ours {peer / ours:.2f}", flush=True
            )
