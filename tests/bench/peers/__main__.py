"""Tender against other schedulers, on one node with 16 one-CPU slots.

Every trial starts its scheduler afresh, in namespaces that reach only loopback.
First run `cargo build --release -p tender -p tender-bench`.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import install
import namespace
import report
import targets
from processes import CACHE
from trial import OTHERS, Trial

RELEASE = Path(__file__).resolve().parents[3] / "target/release"
PEERS = ["tender", *OTHERS]
MEASURES = ["memory", "latency", "rate"]
CANNOT_RUN_HERE = 77


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def arguments() -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    add = shared.add_argument
    add("--runs", type=positive, default=5, help="trials of each, taken in turns (5)")
    add("--tender", type=Path, default=RELEASE / "tender", help="the binary to measure")
    add(
        "--bench",
        type=Path,
        default=RELEASE / "tender-bench",
        help="the library's caller",
    )
    add(
        "--dir",
        type=Path,
        default=CACHE,
        help="where trials keep their files; use a real disk",
    )
    add("--json", action="store_true", help="print one JSON object")

    parser = argparse.ArgumentParser(
        prog="python3 tests/bench/peers", description=__doc__
    )
    command = parser.add_subparsers(dest="command", required=True).add_parser
    command(
        "install",
        help=f"unpack the peers in {CACHE}; needs Debian 12, micromamba and pip",
    )
    add = command(
        "compare", parents=[shared], help="rate, latency and idle memory"
    ).add_argument
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add(
        "--measures",
        nargs="+",
        choices=MEASURES,
        help="default: all, and of Nomad only memory",
    )
    add("--tasks", type=positive, help="in a burst (2000; Slurm 320, Nomad 150)")
    add("--samples", type=positive, default=15, help="of latency, in each trial (15)")
    add(
        "--settle", type=float, default=3, help="idle seconds before memory is read (3)"
    )
    add = command(
        "scale", parents=[shared], help="time and memory of two arrays"
    ).add_argument
    add(
        "--tasks",
        type=positive,
        default=10_000,
        help="in the small one, a tenth of the large",
    )
    return parser.parse_args()


def take_turns(options: argparse.Namespace, trials: dict[str, Trial]) -> report.Trials:
    if not namespace.is_possible():
        print(namespace.NEEDS, file=sys.stderr)
        sys.exit(CANNOT_RUN_HERE)
    results: report.Trials = {who: [] for who in trials}
    options.dir.mkdir(parents=True, exist_ok=True)
    # Files go only at the very end, since removing many slows whichever trial comes next.
    with tempfile.TemporaryDirectory(
        prefix="peers-", dir=options.dir.resolve()
    ) as scratch:
        for run in range(1, options.runs + 1):
            for who, trial in trials.items():
                os.sync()
                results[who].append(figures := trial.run(Path(scratch)))
                shown = ", ".join(
                    f"{name} {value:.1f}" for name, value in figures.items()
                )
                print(f"run {run} of {who}: {shown}", file=sys.stderr)
    return results


def main() -> None:
    options = arguments()
    if options.command == "install":
        return install.install()
    binaries = str(options.tender.resolve()), str(options.bench.resolve())
    trials = {}
    if options.command == "scale":
        for size in (options.tasks, 10 * options.tasks):
            trials[str(size)] = Trial("tender", ["scale"], *binaries, size)
        aims = targets.of_scale(*trials)
    else:
        if absent := install.missing(options.peers):
            sys.exit(f"{', '.join(absent)}: not in {CACHE}; run the command `install`")
        for peer in options.peers:
            measures = options.measures or (["memory"] if peer == "nomad" else MEASURES)
            sizes = options.tasks, options.samples, options.settle
            trials[peer] = Trial(peer, measures, *binaries, *sizes)
        aims = targets.AGAINST_PEERS
    report.show(take_turns(options, trials), aims, options.json)


if __name__ == "__main__":
    main()
