"""Label-free training on real imagery of two dates: each method, its baselines, and a city it has not seen.

python -m benchmarks.overhead NAIP OUT

NAIP holds `<city>/<year>/<place>.tif`. Training is never given `pairs.csv`; `evaluate` scores its result afterwards.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import cvgl_ray
from benchmarks import runs, two_dates
from cvgl_ray.runs.folder import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, metavar="NAIP")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder for the tasks and runs")
    parser.add_argument("--left-out", help="the city that is not trained on; by default the first")
    options = parser.parse_args()
    out, cities = options.out.resolve(), two_dates.cities_in(options.source)
    left_out = options.left_out or cities[0]
    print(f"{runs.machine()}\n\n| Task | Training | R@1 | R@5 | Seconds |\n|---|---|---|---|---|")

    def row(task: Path, label: str, training: str, model: str, seconds: float | None = None) -> None:
        metrics = cvgl_ray.evaluate(model, data=task, out=out / "score.json", quiet=True).metrics
        time = "" if seconds is None else f"{seconds:.0f}"
        print(f"| {label} | {training} | {metrics['recall@1']:.1f} | {metrics['recall@5']:.1f} | {time} |", flush=True)

    def train(method: str, task: Path, name: str, *overrides: str) -> tuple[RunFolder, float]:
        folders = ("--queries", task / "queries", "--references", task / "references")
        return runs.train(method, out / name, *folders, *overrides, storage=out / f"{name}-storage")

    for method, views in (("steam", 4), ("pplr", 1)):
        task = two_dates.build(options.source, out / f"views-{views}", views, cities)
        label = f"{views} view{'s' * (views > 1)}"
        run, seconds = train(method, task, method)
        row(task, label, "none", run.stage("initial"))
        row(task, label, "cold start", run.stage("cold_start"))
        row(task, label, f"`{method}-small`", run.path, seconds)

        cold, later = (runs.stage_seconds(run, stage) for stage in ("cold_start", "self_train"))
        epochs = math.ceil(len(run.history("cold_start")) * (cold + later) / cold)
        longer, seconds = train(method, task, f"{method}-cold", "self_train=null", f"cold_start.epochs={epochs}")
        row(task, label, f"cold start alone, {epochs} epochs", longer.path, seconds)

        mutual, seconds = train(method, task, f"{method}-mutual", "self_train.selector={name: mutual, threshold: 0.04}")
        row(task, label, "cold start, then mutual top-1", mutual.path, seconds)

        others = two_dates.build(options.source, out / f"others-{views}", views, sorted({*cities} - {left_out}))
        unseen = two_dates.build(options.source, out / f"{left_out}-{views}", views, [left_out])
        run, seconds = train(method, others, f"{method}-others")
        row(unseen, f"{label}, {left_out} only", "none", run.stage("initial"))
        row(unseen, f"{label}, {left_out} only", "cold start on the other cities", run.stage("cold_start"))
        row(unseen, f"{label}, {left_out} only", f"`{method}-small` on the other cities", run.path, seconds)


if __name__ == "__main__":
    main()
