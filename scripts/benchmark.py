"""Time streampca beside its peers. docs/benchmarks.md gives the method and the figures.

env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python scripts/benchmark.py headline
"""

import argparse
from importlib import import_module
from pathlib import Path

SUITES = {
    "headline": "the nine workloads, and four more, beside each peer",
    "targets": "latency, scaling, updates, memory and the cluster",
    "sweep": "random shapes, formats and operations beside the best alternative",
    "cold": "one input larger than memory, read from the disk",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="headline", choices=SUITES, help=str(SUITES))
    parser.add_argument("names", nargs="*", help="run only these workloads or cases")
    parser.add_argument("--data", type=Path, default=Path("benchmark-data"), help="kept for reuse")
    parser.add_argument("--seed", type=int, help="of the sweep; default: a new one each time")
    parser.add_argument("--quick", action="store_true", help="slow peers on table only")
    parser.add_argument("--chart", type=Path, help="draw the headline figures into this file")
    arguments = parser.parse_intermixed_args()
    arguments.data.mkdir(exist_ok=True)
    print(import_module("benchmarks.machine").describe(), end="\n\n", flush=True)
    import_module(f"benchmarks.{arguments.suite}").main(arguments)


if __name__ == "__main__":
    main()
