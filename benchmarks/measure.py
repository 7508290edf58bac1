"""Helpers that read a process's CPU time and memory, and format the results."""

import math
import os
import time
from pathlib import Path

import psutil


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_s(pid):
    """CPU time of a process and its children, from CPU clocks, which are finer than /proc."""
    return sum(time.clock_gettime(~each.pid << 3 | 2) for each in family(pid))


def rss_mib(pid):
    return sum(each.memory_info().rss for each in family(pid)) / 2**20


def peak_rss_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def percentile(values, share):
    return sorted(values)[math.ceil(share * len(values)) - 1]


def machine():
    return f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}"


def verdict(held):
    return "holds" if held else "MISSED"
