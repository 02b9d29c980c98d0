"""Medians of trials, and the ratios that the targets bound."""

import json
import operator
import statistics
from dataclasses import dataclass

from trial import Figures

BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
# By who was measured: a scheduler, or a size of array.
Trials = dict[str, list[Figures]]


@dataclass
class Target:
    what: str
    ours: tuple[str, str]
    # Who it is compared with, and their figures, of which the highest counts.
    theirs: tuple[str, *tuple[str, ...]]
    bound: str
    limit: float


def show(trials: Trials, targets: list[Target], as_json: bool) -> None:
    medians = {
        who: {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        for who, runs in trials.items()
    }
    verdicts = []
    for target in targets:
        (who, name), (other, *names) = target.ours, target.theirs
        if name in medians.get(who, {}) and names[0] in medians.get(other, {}):
            ours, theirs = (
                medians[who][name],
                max(medians[other][name] for name in names),
            )
            holds = BOUNDS[target.bound](ours / theirs, target.limit)
            verdicts.append(
                {
                    "what": target.what,
                    "figure": ours,
                    "against": theirs,
                    "ratio": ours / theirs,
                    "target": f"{target.bound} {target.limit:.4g}",
                    "verdict": "met" if holds else "MISSED",
                }
            )
    if as_json:
        print(json.dumps({"trials": trials, "medians": medians, "targets": verdicts}))
        return
    print(f"{'':34} {'median':>9}  range")
    for who, figures in medians.items():
        for name, median in figures.items():
            values = [run[name] for run in trials[who]]
            print(
                f"{who:11} {name:22} {median:9.1f}  {min(values):.1f} to {max(values):.1f}"
            )
    print()
    for verdict in verdicts:
        line = "{what}: {figure:.1f} against {against:.1f}, ratio {ratio:.2f}"
        print(f"{line} (target {{target}}: {{verdict}})".format_map(verdict))
