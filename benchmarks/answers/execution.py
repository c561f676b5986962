"""Runs a program that a model wrote, in a process and a folder of its own, under limits.

The limits stop a mistake, such as an endless loop. They are no defence against a hostile program.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_MEMORY = 512 * 2**20
_FILE_SIZE = 2**20
_WAITING_FACTOR = 5  # on the seconds, for a program that sleeps or a machine that is busy
_PASSED = 42  # not 0, with which a program may exit before its tests have run

_RUNNER = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_CPU, ({seconds}, {seconds}))
resource.setrlimit(resource.RLIMIT_AS, ({memory}, {memory}))
resource.setrlimit(resource.RLIMIT_FSIZE, ({file_size}, {file_size}))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
runpy.run_path("program.py")
raise SystemExit({passed})
"""


def runs_to_its_end(program: str, seconds: int = 3) -> bool:
    """Whether the program finishes without an error, in this much processor time."""
    runner = _RUNNER.format(seconds=seconds, memory=_MEMORY, file_size=_FILE_SIZE, passed=_PASSED)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(program, encoding="utf-8")
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", runner],
            cwd=folder,
            env={},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            return process.wait(seconds * _WAITING_FACTOR) == _PASSED
        except subprocess.TimeoutExpired:
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any process that it began
            process.wait()
