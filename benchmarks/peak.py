"""This process's peak resident memory, on Linux."""

import re
from pathlib import Path


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
