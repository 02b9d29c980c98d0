"""Times small functions on `tender.Executor` and on Dask, in turns, with warm workers.

It needs a running cluster, such as `tender dev`, and `pip install distributed`.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module

import tender


def increment(number: int) -> int:
    return number + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    numbers, workers = range(options.calls), options.workers
    # By name, so that this file can be checked where Dask is not installed.
    distributed = import_module("distributed")

    with (
        tender.Executor(max_workers=workers, mem="512M", idle="1h") as pool,
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as dask,
    ):
        ways: dict[str, Callable[[], list[int]]] = {
            "Tender, map": lambda: list(pool.map(increment, numbers)),
            "Dask, map": lambda: dask.gather(dask.map(increment, numbers, pure=False)),
            "Tender, submit": lambda: [
                it.result() for it in [pool.submit(increment, n) for n in numbers]
            ],
            "Dask, submit": lambda: dask.gather(
                [dask.submit(increment, n, pure=False) for n in numbers]
            ),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        # The first round only warms both up.
        for _ in range(1 + options.runs):
            for name, way in ways.items():
                start = time.perf_counter()
                results = way()
                times[name].append(time.perf_counter() - start)
                print(f"{name}: {times[name][-1]:.2f} s", file=sys.stderr)
                if results != [n + 1 for n in numbers]:
                    raise SystemExit(f"{name} gave wrong results")
                # Dask forgets its tasks afterwards, which must not slow the next turn.
                deadline = time.monotonic() + 120
                while cluster.scheduler.tasks:
                    if time.monotonic() > deadline:
                        raise SystemExit("Dask has not released its tasks")
                    time.sleep(0.05)

    print(f"{options.calls} calls, {workers} workers, Dask {distributed.__version__}")
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[1]:.1f}")
    for name, (_, *secs) in times.items():
        spread = f"{min(secs):.2f} to {max(secs):.2f}"
        print(f"{name:15} median {statistics.median(secs):6.2f} s ({spread})")


if __name__ == "__main__":
    main()
