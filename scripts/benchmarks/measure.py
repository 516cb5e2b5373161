"""Timing a function or a command in a process of its own."""

import json
import statistics
import subprocess
import sys
import time
import warnings
from importlib import import_module
from pathlib import Path

# A run this long is timed once, since a warm-up would change little.
_LONG_SECONDS = 8
# A new process starts with its parent's peak in `ru_maxrss`, so it reports its own.
_REPORT_PEAK = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
import streampca.__main__
"""


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_head(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|")


def timed(action):
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def best_seconds(action, repeats=3):
    return min(timed(action)[0] for _ in range(repeats))


def _peak(status):
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def in_own_process(name, *arguments, batches=(None,), limit=240):
    """The median seconds at the best batch size, the peak bytes and the result of a contender."""
    request = json.dumps([name, list(arguments), batches])
    try:
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.measure", request],
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        return {"failure": f"over {limit} s"}
    if done.returncode:
        return {"failure": done.stderr.strip().rpartition("\n")[2][:100] or "killed"}
    return json.loads(done.stdout.splitlines()[-1])


def command(*arguments):
    """The wall seconds, the peak bytes and the summary of a streampca command."""
    line = [sys.executable, "-c", _REPORT_PEAK, *map(str, arguments), "--json"]
    seconds, done = timed(lambda: subprocess.run(line, capture_output=True, text=True))
    assert done.returncode == 0, done.stderr
    return seconds, _peak(done.stderr), json.loads(done.stdout)


def _measure(name, arguments, batches):
    contender = getattr(import_module("benchmarks.contenders"), name)

    def run(batch):
        return timed(lambda: contender(*arguments, *[batch] * (batch is not None)))

    first = run(batches[0])
    trials = {batch: run(batch) for batch in batches[first[0] > 2 * _LONG_SECONDS :]}
    if first[0] > 2 * _LONG_SECONDS:
        trials[batches[0]] = first
    batch = min(trials, key=lambda batch: trials[batch][0])
    Path("/proc/self/clear_refs").write_text("5" if len(batches) > 1 else "1")  # Resets the peak.
    repeats = 0 if trials[batch][0] > _LONG_SECONDS else 4 if trials[batch][0] > 1.5 else 6
    runs = [trials[batch], *(run(batch) for _ in range(repeats))]
    return {
        "seconds": statistics.median(seconds for seconds, _ in runs),
        "peak": _peak(Path("/proc/self/status").read_text())
        if repeats or len(batches) == 1
        else None,
        "batch": batch,
        "result": runs[0][1],
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(_measure(*json.loads(sys.argv[1])), default=lambda array: array.tolist()))
