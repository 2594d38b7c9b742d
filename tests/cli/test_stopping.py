import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

HANGS = """
import ctypes, pathlib, subprocess
def served(x):
    subprocess.Popen(["sleep", "600"])
    pathlib.Path("started").touch()
    ctypes.PyDLL(None).sleep(600)  # Native code that holds the interpreter's lock.
"""


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("verb", "stop"),
    [
        ("record -o a.run", signal.SIGTERM),
        ("record -o a.run", signal.SIGKILL),
        ("compare --on eager --ray local", signal.SIGKILL),
    ],
)
def test_a_stopped_command_leaves_no_process(tmp_path, verb, stop):
    (tmp_path / "server.py").write_text(HANGS)
    np.save(tmp_path / "x.npy", np.ones((2, 4), np.float32))
    words = f"-m samebits {verb} torch.nn:Identity x.npy --on python:call=server.py:served"
    command, family = subprocess.Popen([sys.executable, *words.split()], cwd=tmp_path), []
    try:
        assert wait_for((tmp_path / "started").exists, 120)
        family = psutil.Process(command.pid).children(recursive=True)
        assert "sleep" in [process.name() for process in family]
        os.kill(command.pid, stop)
        assert command.wait(30) == -stop
        assert wait_for(lambda: not any(map(is_alive, family)), 10)
        assert stop == signal.SIGKILL or not list(tmp_path.glob(".*.tmp"))
    finally:
        command.kill()
        for process in filter(is_alive, family):
            process.kill()
