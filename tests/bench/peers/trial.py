"""One scheduler, started afresh in namespaces of its own, and measured once."""

import json
import random
import statistics
import sys
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import namespace
from hyperqueue_peer import HyperQueue
from nomad_peer import Nomad
from peer import Peer, Probe, Spawn
from processes import daemons_mib, seconds
from slurm_peer import Slurm
from tender_peer import Tender

OTHERS = {"spawn": Spawn, "hyperqueue": HyperQueue, "slurm": Slurm, "nomad": Nomad}
Figures = dict[str, float]


@dataclass
class Trial:
    peer: str
    measures: list[str]
    tender: str
    bench: str
    tasks: int | None = None
    samples: int = 1
    settle: float = 0

    def run(self, scratch: Path) -> Figures:
        argv = [sys.executable, "-B", __file__, json.dumps(asdict(self))]
        return dict(json.loads(namespace.confined(argv, scratch)))

    def measure(self) -> Figures:
        peer: Peer
        peer = (
            Tender(self.tender, self.bench)
            if self.peer == "tender"
            else OTHERS[self.peer]()
        )
        namespace.furnish(peer.hierarchies)
        peer.start()
        figures: Figures = {"task_cgroups": len(peer.task_cgroups())}
        count = self.tasks or peer.tasks
        if "memory" in self.measures:
            time.sleep(self.settle)
            figures |= {
                "idle_rss_mib": daemons_mib("Rss"),
                "idle_pss_mib": daemons_mib("Pss"),
            }
        if "latency" in self.measures:
            for name, probe in peer.probes().items():
                figures[f"p50_ms.{name}"] = self.median_ms(probe)
        if sync := figures.get("p50_ms.sync"):
            figures["p50_ms.less_syncs"] = figures["p50_ms.library"] - 2 * sync
        if "rate" in self.measures:
            for name, burst in peer.bursts().items():
                figures[f"tasks_per_s.{name}"] = count / seconds(partial(burst, count))
        if "scale" in self.measures and isinstance(peer, Tender):
            figures |= peer.weigh_array(count)
        peer.stop()
        return figures

    def median_ms(self, probe: Probe) -> float:
        values = []
        for _ in range(self.samples):
            time.sleep(
                random.uniform(0.1, 0.4)
            )  # Go idle, and out of step with any tick.
            values.append(probe() / 1e6)
        return statistics.median(values)


if __name__ == "__main__":
    print(json.dumps(Trial(**json.loads(sys.argv[1])).measure()))
