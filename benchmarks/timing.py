"""Timing a function, and formatting its row in the table of `make bench`."""

import time

import numpy as np


def time_call(function, repeat_count=1):
    """Return the result of `function`, and its median time in seconds."""
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return result, float(np.median(times))


def format_row(description, baseline_name, baseline, result, agreement, unit="tiles/s"):
    ratio = result / baseline if unit == "tiles/s" else baseline / result
    values = [f"{value:,.{int(value < 100)}f} {unit}" for value in (baseline, result)]
    return [
        description,
        baseline_name,
        *values,
        f"**{ratio:.1f}**",
        agreement,
    ]
