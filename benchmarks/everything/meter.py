"""The seconds and the peak memory of a function or a command, on Linux."""

import contextlib
import ctypes
import gc
import subprocess
import tempfile
import threading
import time

import psutil


def _resident(root):
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def _watched(root, job):
    done, peaks = threading.Event(), [_resident(root)]

    def watch():
        while not done.wait(0.1):
            peaks.append(_resident(root))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    try:
        result = job()
    finally:
        done.set()
    return time.perf_counter() - start, max(peaks) / 2**20, result


def function(job):
    """Seconds, MiB and the result."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _watched(psutil.Process(), job)


def command(words, codes=(0,), folder=None):
    """Seconds and MiB, child processes included. Any other exit code is an error."""
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, words)), stdout=output, stderr=subprocess.STDOUT, cwd=folder)
        seconds, peak, code = _watched(process, process.wait)
        output.seek(0)
        if code not in codes:
            raise RuntimeError(f"exit code {code}: {output.read()[-600:]}")
    return seconds, peak
