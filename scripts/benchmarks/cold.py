"""One input larger than memory, read from the disk. Linux only."""

import os

import h5py
import psutil

from benchmarks.data import Dense
from benchmarks.measure import command, print_head, print_row, timed


def _write(path, size):
    block = Dense(2**16, 256).whole()
    with h5py.File(path, "w") as file:
        array = file.create_dataset(
            "X", (size // block.nbytes * len(block) + len(block), 256), "f4"
        )
        for number, start in enumerate(range(0, len(array), len(block))):
            array[start : start + len(block)] = block * (1 + number / 1e4)
        return len(array)


def _forget(path):
    os.sync()
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read(path):
    buffer = bytearray(2**22)
    with open(path, "rb", 0) as file:
        while file.readinto(buffer):
            pass


def main(arguments):
    path, model, scores = (arguments.data / f"cold{name}.h5" for name in ("", "-model", "-scores"))
    jobs = {
        "fit": ["fit", path, "-o", model, "-k", 16, "--overwrite"],
        "transform": ["transform", model, path, "-o", scores, "--overwrite"],
    }
    try:
        rows = _write(path, int(max(30e9, 1.2 * psutil.virtual_memory().total)))
        size = path.stat().st_size / 1e9
        print_head(f"{size:.1f} GB", "cold", "plain read", "cached", "share of the slower", "peak")
        for name, job in jobs.items():
            quarter = [*job, "--rows", f"0:{rows // 4}"]
            cached = size / 4 / min(command(*quarter)[2]["seconds"] for _ in range(3))
            _forget(path)
            plain = size / timed(lambda: _read(path))[0]
            _forget(path)
            _, peak, summary = command(*job)
            cold = size / summary["seconds"]
            rates = (f"{rate:.2f} GB/s" for rate in (cold, plain, cached))
            print_row(name, *rates, f"{cold / min(plain, cached):.0%}", f"{peak / 1e6:.0f} MB")
    finally:
        for file in (path, model, scores):
            file.unlink(missing_ok=True)
