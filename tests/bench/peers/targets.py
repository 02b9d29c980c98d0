"""What Tender aims for."""

from report import Target

RATE = ("tender", "tasks_per_s.array")
AGAINST_PEERS = [
    Target(
        "tasks/s, to HyperQueue's",
        RATE,
        ("hyperqueue", "tasks_per_s.job"),
        "at least",
        1.5,
    ),
    Target(
        "tasks/s with 8 KiB of variables and --output, to HyperQueue's without",
        ("tender", "tasks_per_s.laden"),
        ("hyperqueue", "tasks_per_s.job"),
        "at least",
        1.2,
    ),
    Target(
        "tasks/s in a cached image, to those without",
        ("tender", "tasks_per_s.image"),
        RATE,
        "at least",
        0.5,
    ),
    Target(
        "tasks/s, to Slurm's better",
        RATE,
        ("slurm", "tasks_per_s.array", "tasks_per_s.steps"),
        "at least",
        10,
    ),
    Target(
        "ms to start through the library less two syncs, to HyperQueue's",
        ("tender", "p50_ms.less_syncs"),
        ("hyperqueue", "p50_ms.library"),
        "at most",
        1.25,
    ),
    Target(
        "ms to start through tender run, to srun's",
        ("tender", "p50_ms.run"),
        ("slurm", "p50_ms.srun"),
        "under",
        1 / 3,
    ),
    Target(
        "ms to start through sbatch, to Slurm's",
        ("tender", "p50_ms.sbatch"),
        ("slurm", "p50_ms.sbatch"),
        "at most",
        1 / 3,
    ),
    Target(
        "steps/s through srun, to Slurm's",
        ("tender", "tasks_per_s.steps"),
        ("slurm", "tasks_per_s.steps"),
        "at least",
        3,
    ),
    Target(
        "idle MiB, to Nomad's",
        ("tender", "idle_rss_mib"),
        ("nomad", "idle_rss_mib"),
        "under",
        1 / 3,
    ),
]


def of_scale(small: str, large: str) -> list[Target]:
    """For ten times the tasks."""
    what = f"of {large} tasks, to those of {small}"
    return [
        Target(
            f"seconds {what}", (large, "seconds"), (small, "seconds"), "at most", 11
        ),
        Target(
            f"peak MiB {what}", (large, "peak_mib"), (small, "peak_mib"), "at most", 2
        ),
    ]
