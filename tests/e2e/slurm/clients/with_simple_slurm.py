import datetime
import time
from pathlib import Path

from simple_slurm import Slurm

slurm = Slurm(
    array=range(3, 5),
    cpus_per_task=2,
    job_name="name",
    output=f"{Slurm.JOB_ARRAY_MASTER_ID}_{Slurm.JOB_ARRAY_ID}.out",
    time=datetime.timedelta(minutes=2, seconds=3),
    wait=True,
)
job = slurm.sbatch(f"echo {Slurm.SLURM_ARRAY_TASK_ID}")
assert [Path(f"{job}_{index}.out").read_text() for index in (3, 4)] == ["3\n", "4\n"]
assert Slurm(ntasks=2).srun("true") == 0

slurm = Slurm(job_name="sleeper")
job = slurm.sbatch("sleep 100")
slurm.squeue.update_squeue()
assert slurm.squeue.jobs[job]["NAME"] == "sleeper", slurm.squeue.jobs
slurm.scancel.cancel_job(job)
while job in slurm.squeue.jobs:
    time.sleep(0.1)
    slurm.squeue.update_squeue()
