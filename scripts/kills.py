"""Kill real updates at random moments, run each again, and compare with an unbroken run.

python scripts/kills.py --kills 200
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import h5py
import numpy as np

ARRAYS = ("mean", "scale", "components", "explained_variance", "sums/scatter")
#: What a kill leaves beside the model shows where it landed. The first match counts.
TRACES = {
    "publishing the model": ".model.h5.draft-*",
    "writing a checkpoint": ".model.h5.checkpoint.draft-*",
    "in the pass or the solve, with a checkpoint": "model.h5.checkpoint",
    "in the pass, before the first checkpoint": ".model.h5.lock-*",
}


def arrays(path):
    with h5py.File(path) as file:
        return [file[name][...].tobytes() for name in ARRAYS]


class Trial:
    """A model of one file, and the update that adds a second."""

    def __init__(self, folder, rows, columns):
        self.folder, self.work = Path(folder), Path(folder) / "work"
        random = np.random.default_rng(0)
        for name, count in (("0.h5", 2 * columns), ("1.h5", rows)):
            with h5py.File(self.folder / name, "w") as file:
                file["X"] = (
                    random.random((count, columns), np.float32)
                    * np.linspace(2, 0.1, columns, dtype="f4") ** 8
                )
        self.work.mkdir()
        assert self.start("../0.h5").wait() == 0
        self.old = arrays(shutil.copy(self.work / "model.h5", self.folder / "old.model"))
        started = time.monotonic()
        assert self.start().wait() == 0
        self.seconds, self.new = time.monotonic() - started, arrays(self.work / "model.h5")

    def start(self, inputs="../*.h5"):
        command = ["update", "model.h5", inputs, "-k", "8", "--checkpoint-every", "0"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(
            [sys.executable, "-m", "streampca", *command], cwd=self.work, **quiet
        )

    def kill(self, random, number=signal.SIGKILL, after=None):
        """Kill at a random moment, or just `after` a file appears. Returns where it landed."""
        shutil.copy(self.folder / "old.model", self.work / "model.h5")
        process = self.start()
        while after and process.poll() is None and not any(self.work.glob(after)):
            time.sleep(0.0002)
        time.sleep(random.uniform(0, 0.002) if after else random.uniform(0.1, 1) * self.seconds)
        process.send_signal(number)
        status, found = process.wait(), arrays(self.work / "model.h5")
        assert found in (self.old, self.new), "the model is neither the old one nor the new"
        place = next(
            (name for name, trace in TRACES.items() if any(self.work.glob(trace))), "starting"
        )
        place = "after the model was in place" if found == self.new else place
        assert self.start().wait() == 0
        assert arrays(self.work / "model.h5") == self.new, "the resumed model differs"
        assert os.listdir(self.work) == ["model.h5"], os.listdir(self.work)
        return place if status else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    wanted, landed, random = parser.parse_args().kills, Counter(), np.random.default_rng(0)
    # Writing takes a few milliseconds, so half of the kills lie in wait for it.
    moments = [None, TRACES["writing a checkpoint"], None, TRACES["publishing the model"]]
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(folder, 400_000, 384)
        while landed.total() < wanted:
            if place := trial.kill(random, after=moments[landed.total() % 4]):
                landed[place] += 1
    for place, count in landed.most_common():
        print(f"{count:5} {place}")
    print(f"{wanted} kills: no model was wrong or lost, and each rerun gave the same bytes.")


if __name__ == "__main__":
    main()
