import socket

from dask.distributed import Client
from dask_jobqueue import SLURMCluster

options = {"interface": "eth0", "scheduler_options": {"dashboard": False}}
with (
    SLURMCluster(
        cores=2, processes=1, memory="1GB", log_directory="logs", **options
    ) as cluster,
    Client(cluster) as client,
):
    cluster.scale(jobs=2)
    client.wait_for_workers(2)
    assert sum(client.gather(client.map(abs, range(-100, 0)))) == 5050
    hosts = set(client.run(socket.gethostname).values())
    assert len(hosts) == 2 and socket.gethostname() not in hosts, hosts
