"""Time on the clock and on the CPU, for the other benchmarks."""

import subprocess
import sys
import time

import numpy as np
import psutil


def seconds(work, *arguments, **options):
    """Of the clock, and of the CPU in this process and its children."""
    started = _now()
    work(*arguments, **options)
    return _now() - started


def python(*words, cwd=None):
    """Run a new interpreter. Its output is shown only if it fails."""
    done = subprocess.run([sys.executable, *map(str, words)], cwd=cwd, capture_output=True)
    if done.returncode:
        sys.exit(f"{done.args} failed:\n{done.stderr.decode()}")


def _now():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return np.array([time.perf_counter(), sum(sum(each.cpu_times()[:4]) for each in family)])
