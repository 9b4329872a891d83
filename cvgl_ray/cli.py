"""The `cvgl` command and the jobs: parse, call, print. Imports wait until a command runs, to keep `--help` quick."""

from __future__ import annotations

import re
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cvgl_ray.errors import CvglError, InputError

if TYPE_CHECKING:
    from cvgl_ray.api import Trained


def _data_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Data (local or s3://)", show_default=False)


Data = Annotated[str | None, _data_option("ROOT", "A benchmark as downloaded, or a folder with queries/, references/.")]
Split = Annotated[str | None, _data_option("NAME", "Which of the benchmark's splits.")]
Queries = Annotated[str | None, _data_option("DIR", "A folder of photos.")]
References = Annotated[list[str] | None, _data_option("PATH", "A map, or a folder of maps or images. Repeatable.")]
Pairs = Annotated[str | None, _data_option("FILE.csv", "True pairs, as columns query,reference.")]
Positions = Annotated[str | None, _data_option("FILE.csv", "Where images lie, as columns file,lat,lon.")]
TileSide = Annotated[float | None, _data_option("METRES", "For maps: the side of the finest tiles.")]
Levels = Annotated[int | None, _data_option("N", "For maps: how many sizes of tile, each twice the last.")]
Overlap = Annotated[float | None, _data_option("SHARE", "For maps: how much of its side a tile shares with the next.")]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="By default one for each GPU, or each node.")]
Run = Annotated[str | None, typer.Option(metavar="RUN", help="The run's folder. By default under $CVGL_STORAGE.")]
Model = Annotated[str | None, typer.Option(metavar="RUN", help="A finished run, or a model folder.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Recipe settings, such as self_train.epochs=20.")
]

_ROWS_SHOWN = 10
_OPTIONS: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False}
app = typer.Typer(
    help="Match street and drone photos to satellite imagery, without paired labels.", no_args_is_help=True, **_OPTIONS
)


@app.command()
def demo(out: Run = None) -> None:
    """Learn, without labels, to match drone photos of a generated town to its map."""
    from cvgl_ray import api

    _print_trained(api.train("demo", out=out))


@app.command()
def recipes(name: Annotated[str | None, typer.Argument()] = None, overrides: Overrides = None) -> None:
    """List the built-in recipes, or print one with every key resolved."""
    from cvgl_ray.recipes.loading import load_recipe, recipe_names

    if name:
        print(load_recipe(name, overrides or ()).as_yaml(), end="")
    else:
        for known in recipe_names():
            print(f"{known:<24}{load_recipe(known).description}")


@app.command()
def check(
    root: Annotated[str | None, typer.Argument(help="The same as --data.")] = None,
    data: Data = None,
    split: Split = None,
    queries: Queries = None,
    references: References = None,
    pairs: Pairs = None,
    positions: Positions = None,
    tile_m: TileSide = None,
    levels: Levels = None,
    overlap: Overlap = None,
) -> None:
    """Say what a data set holds, and list every problem with it."""
    from cvgl_ray.data.check import check as examine
    from cvgl_ray.data.source import Source

    if root and data:
        raise InputError("Give the data set once: as an argument or as --data.")
    data = data if root is None else root
    findings = examine(Source(data, split, queries, references, pairs, positions, tile_m, levels, overlap))
    print("\n".join(findings.lines()))
    raise typer.Exit(0 if findings.usable else 2)


def _train_command(recipe_parameter: Any, default: Any) -> Callable[..., None]:
    """`cvgl train` takes its recipe as an argument, and a job as an option."""

    def train(
        recipe: str = default,
        overrides: Overrides = None,
        data: Data = None,
        split: Split = None,
        queries: Queries = None,
        references: References = None,
        pairs: Pairs = None,
        positions: Positions = None,
        tile_m: TileSide = None,
        levels: Levels = None,
        overlap: Overlap = None,
        out: Run = None,
        workers: Workers = None,
    ) -> None:
        """Train a model. The same command resumes an unfinished run. Without data, the generated example is used."""
        from cvgl_ray import api

        source: Any = _source(data, split, queries, references, pairs, positions, tile_m, levels, overlap)
        _print_trained(api.train(recipe, overrides=overrides or (), out=out, workers=workers, **source))

    train.__annotations__["recipe"] = Annotated[str, recipe_parameter]
    return train


_RECIPE_HELP = "A name from `cvgl recipes`, a YAML file, or pplr, steam or uav for whichever suits the data."
app.command()(_train_command(typer.Argument(help=_RECIPE_HELP), ...))


@app.command()
def evaluate(
    model: Model = None,
    index: Annotated[
        str | None, typer.Option("--index", metavar="INDEX", help="In place of --model: embeds only the queries.")
    ] = None,
    data: Data = None,
    split: Split = None,
    queries: Queries = None,
    references: References = None,
    pairs: Pairs = None,
    positions: Positions = None,
    tile_m: TileSide = None,
    levels: Levels = None,
    overlap: Overlap = None,
    out: Annotated[str | None, typer.Option(metavar="FILE.json", help="By default under $CVGL_STORAGE.")] = None,
    workers: Workers = None,
) -> None:
    """Score a model, or an index, by the data set's own protocol."""
    from cvgl_ray import api

    source: Any = _source(data, split, queries, references, pairs, positions, tile_m, levels, overlap)
    result = api.evaluate(model, index=index, out=out, workers=workers, **source)
    for summary in (result.summary, *result.summary["other_splits"]):
        subset = ", a subset" if result.summary["subset"] else ""
        print(f"\n{result.summary['dataset']} {summary['split']}{subset}")
        earlier = {f"after {step}": metrics for step, metrics in list(summary.get("steps", {}).items())[:-1]}
        _print_table({**earlier, summary["protocol"]: summary["metrics"], **summary["other_rules"]})
        for note in summary.get("notes", ()):
            print(note)
        if unscored := summary.get("unscored_queries"):
            print(f"Left out of recall and AP, having no true pair: {unscored:,} of {summary['queries']:,} queries.")
    print(f"\nWrote {result.path}, with each query's predictions beside it.")


@app.command()
def index(
    model: Model = None,
    data: Data = None,
    split: Split = None,
    queries: Queries = None,
    references: References = None,
    pairs: Pairs = None,
    positions: Positions = None,
    tile_m: TileSide = None,
    levels: Levels = None,
    overlap: Overlap = None,
    out: Annotated[str | None, typer.Option(metavar="INDEX", help="By default under $CVGL_STORAGE.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default one for each GPU or CPU.")] = None,
    exact_up_to: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Past this many references (200,000), search with FAISS.")
    ] = None,
) -> None:
    """Embed references into an index. The same command resumes a build, and other references are added to it."""
    from cvgl_ray import index_api

    options: Any = _source(data, split, queries, references, pairs, positions, tile_m, levels, overlap)
    options |= {} if exact_up_to is None else {"exact_up_to": exact_up_to}
    built = index_api.build_index(model, out=out, workers=workers, **options)
    found = built.approximation
    search = f"FAISS {found.factory}, with a measured recall@10 of {found.recall_at_10:.3f}" if found else "exact"
    print(f"{built.path} holds {built.count:,} references, {built.embedded:,} of them new. Search is {search}.")
    print(f"Next: cvgl locate YOUR_PHOTOS --index {shlex.quote(built.path)}")


@app.command()
def locate(
    photos: Annotated[list[str], typer.Argument(metavar="PHOTOS...", help="Files or folders, local or s3://.")],
    index: Annotated[str, typer.Option("--index", metavar="INDEX", help="From `cvgl index`.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="A .csv, .geojson or .kml file.")] = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="How many references each row lists.")] = 5,
) -> None:
    """Say where photos were taken."""
    from cvgl_ray import index_api

    located = index_api.locate(photos, index, out=out, top=top)
    for fix in located.fixes[:_ROWS_SHOWN]:
        place = f"{fix.x:.1f}, {fix.y:.1f}" if fix.x is not None else fix.reason or f"{fix.lat:.6f}, {fix.lon:.6f}"
        print(f"{fix.file}  {fix.status}  {place}  {fix.reference or ''}".rstrip())
    statuses = Counter(fix.status for fix in located.fixes)
    print(f"Wrote {located.path}: {', '.join(f'{count:,} {status}' for status, count in statuses.most_common())}.")
    if set(statuses) == {"error"}:
        raise InputError("No photo could be read.")


@app.command("import")
def import_(
    checkpoint: Annotated[str, typer.Argument(help="A .pth file of Sample4Geo or Game4Loc.")],
    out: Annotated[str, typer.Option(metavar="MODEL", help="The model folder to write.")],
    query_size: Annotated[
        str, typer.Option(metavar="HxW", help="Sample4Geo's is 140x768 for CVUSA and CVACT, and 384x768 for VIGOR.")
    ] = "384x384",
    reference_size: Annotated[str, typer.Option(metavar="HxW")] = "384x384",
    backbone: Annotated[str | None, typer.Option(metavar="NAME", help="In timm, if not the released one.")] = None,
) -> None:
    """Turn a checkpoint of Sample4Geo or Game4Loc into a model folder."""
    from cvgl_ray import index_api

    queries, references = _size(query_size, "--query-size"), _size(reference_size, "--reference-size")
    model = index_api.import_model(checkpoint, out, query_size=queries, reference_size=references, backbone=backbone)
    print(f"Wrote {model.architecture.backbone} to {model.folder}.")
    print(f"Photos will be resized to {query_size}. A checkpoint does not record that: see --query-size in --help.")


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="One run, or several to compare.")],
    out: Annotated[str | None, typer.Option(metavar="FILE.html", help="For one run, by default in its folder.")] = None,
) -> None:
    """Write one self-contained HTML page about a run, or comparing several."""
    from cvgl_ray import api

    print(f"Wrote {api.write_report(*runs, out=out)}. Open it in a browser.")


def main() -> None:
    _run(app)


def train_job(method: str) -> None:
    """The command line of a training job: `cvgl train` with the method's recipe for the data, unless --recipe."""
    _run_alone(_train_command(typer.Option(help=_RECIPE_HELP), method))


def evaluate_job() -> None:
    _run_alone(evaluate)


def index_job() -> None:
    _run_alone(index)


def locate_job() -> None:
    _run_alone(locate)


def _run_alone(command: Callable[..., None]) -> None:
    job = typer.Typer(**_OPTIONS)
    job.command()(command)
    _run(job)


def _run(application: typer.Typer) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as for Ctrl-C: release the lease, end the workers
    try:
        application()
    except (CvglError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _source(*values: Any) -> dict[str, Any]:
    names = ("data", "split", "queries", "references", "pairs", "positions", "tile_m", "levels", "overlap")
    return dict(zip(names, values, strict=True))


def _size(text: str, option: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:x(\d+))?", text.strip().lower())):
        raise InputError(f"{option} {text}: give the height and width in pixels, such as 140x768.")
    return int(match[1]), int(match[2] or match[1])


def _print_trained(trained: Trained) -> None:
    path = shlex.quote(trained.path)
    if trained.scores:
        print()
        names = {name: "before training" if name == "initial" else f"after {name}" for name in trained.scores}
        _print_table({names[name]: metrics for name, metrics in trained.scores.items()})
    print(f"\nWrote the model and report.html to {trained.path}. Next: cvgl evaluate --model {path} --data YOUR_DATA")


def _print_table(rows: dict[str, dict[str, float]]) -> None:
    columns = list(dict.fromkeys(name for metrics in rows.values() for name in metrics))
    width = max(map(len, rows))
    print(" " * width + "".join(f"{column:>11}" for column in columns))
    for name, metrics in rows.items():
        cells = (f"{metrics[column]:.2f}" if column in metrics else "" for column in columns)
        print(f"{name:<{width}}" + "".join(f"{cell:>11}" for cell in cells))
