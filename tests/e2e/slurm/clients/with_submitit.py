import os
import socket
import time
from pathlib import Path

import submitit


def square(number):
    return number * number, socket.gethostname()


def fail():
    raise ValueError("on purpose")


class Training:
    """Its first attempt lasts until it is warned."""

    def __init__(self):
        self.steps = 0

    def __call__(self, name):
        self.steps += 1
        Path(name).touch()
        while self.steps == 1:
            time.sleep(0.1)
        return self.steps, os.environ["SLURM_RESTART_COUNT"]

    def checkpoint(self, name):
        return submitit.helpers.DelayedSubmission(self, name)


executor = submitit.AutoExecutor(folder="logs/%j")
assert executor.cluster == "slurm"
executor.update_parameters(timeout_min=5, mem_gb=0.5, slurm_array_parallelism=2)
squares = executor.map_array(square, range(4))
failing = executor.submit(fail)
# With 55 of 60 seconds to go it is warned by its time limit, and the other by submitit's own hook for tests.
preempted = executor.submit(Training(), "preempted")
executor.update_parameters(timeout_min=1, slurm_signal_delay_s=55)
timed_out = executor.map_array(Training(), ["timed_out"])[0]

results = [job.result() for job in squares]
assert [value for value, _ in results] == [0, 1, 4, 9]
assert all(host != socket.gethostname() for _, host in results), results
assert "on purpose" in str(failing.exception())
while not Path("preempted").exists():
    time.sleep(0.1)
preempted._interrupt()
assert preempted.result() == (2, "1")
assert timed_out.result() == (2, "1")
while (state := failing.watcher.get_state(failing.job_id, mode="force")) == "RUNNING":
    time.sleep(0.1)
assert state == "FAILED", state
