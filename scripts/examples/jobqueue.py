"""Fit and project on Dask workers that dask-jobqueue starts through Slurm.

python jobqueue.py 'data/*.h5' model.h5 scores.zarr --jobs 8 --cores 16 --memory 32GB
"""

import argparse

from dask.utils import parse_bytes
from dask_jobqueue import SLURMCluster
from distributed import Client

from streampca import StreamingPCA

parser = argparse.ArgumentParser(description=__doc__)
for name in ("inputs", "model", "scores"):
    parser.add_argument(name)
parser.add_argument("-k", type=int, default=16)
parser.add_argument("--jobs", type=int, default=2)
parser.add_argument("--cores", type=int, default=1, help="of each job")
parser.add_argument("--memory", default="2GB", help="of each job")
parser.add_argument("--interface", help="the network that the nodes share, such as ib0")
arguments = parser.parse_args()

# One process with a thread for each core: streampca's tasks free the GIL.
cluster = SLURMCluster(
    cores=arguments.cores,
    processes=1,
    memory=arguments.memory,
    interface=arguments.interface,
    scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
)
with cluster, Client(cluster):
    cluster.scale(jobs=arguments.jobs)
    # Dask pauses a worker at 80% of its limit, so the budget stays well below that.
    pca = StreamingPCA(arguments.k, memory=parse_bytes(arguments.memory) // 2)
    pca.fit(arguments.inputs).save(arguments.model)
    print(pca.transform_to(arguments.inputs, arguments.scores))
