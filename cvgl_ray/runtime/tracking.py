"""Copies what a run has written to MLflow, from a thread of the driver.

The run's own files are the record. MLflow being slow or away delays the copy and nothing else: what was not sent
is sent at the next try, or when the command is run again.
"""

from __future__ import annotations

import contextlib
import logging
import os
import posixpath
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import filelock

from cvgl_ray import formats, storage
from cvgl_ray.models import stored
from cvgl_ray.runs.folder import RunFolder
from cvgl_ray.runs.funnel import Truth, epoch_metrics
from cvgl_ray.runs.identity import flatten
from cvgl_ray.training import selections

_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # by default, one call to an absent server takes four minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
_INTERVAL_S = 10


def tracking_uri() -> str:
    folder = storage.absolute("~/cvgl-runs") if storage.is_s3(storage.home()) else storage.home()
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder}/mlflow.db"


@contextlib.contextmanager
def tracked(run: RunFolder, say: Callable[[str], None]) -> Iterator[None]:
    tracker, ended, status = _Tracker(run), threading.Event(), "FAILED"

    def follow() -> None:
        while not ended.is_set():
            with contextlib.suppress(Exception):
                tracker.sync("RUNNING")
            ended.wait(_INTERVAL_S)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        ended.set()
        thread.join()
        try:
            tracker.sync(status)
        except Exception as error:  # MLflow raises whatever its store's driver does
            say(f"MLflow did not take everything ({type(error).__name__}). Running the command again sends the rest.")


class _Tracker:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.truth = run, Truth.of(run)
        # Settled before the thread starts, because starting a local Ray changes HOME for a moment.
        self.uri, self.lock = tracking_uri(), storage.cache_home() / "mlflow.lock"
        # A database, unlike a server, would put artifacts in the working directory.
        self.artifacts = storage.join(storage.home(), "mlartifacts") if self.uri.startswith("sqlite:") else None
        self.client: Any = None
        self.state: dict[str, Any] = {}
        self.status = ""

    def sync(self, status: str) -> None:
        if self.client is None:
            self._open()
        self._once("recipe", self._send_recipe)
        for stage in self.run.recipe().stages:
            for row in self.run.history(stage):
                self._once(f"{stage}/{row['epoch']}", self._send_epoch, stage, row)
        for step, (stage, score) in enumerate(self.run.scores().items()):
            self._once(f"{stage}/{score['test']}", self._send_score, stage, step, score)
        if status == "FINISHED":
            for name in (stored.WEIGHTS, stored.RECORD):
                self._once(name, self._send_file, self.run.file("model", name), "model")
            if storage.exists(self.run.file("report.html")):
                self._send_file(self.run.file("report.html"), None)
        if status != self.status:
            update = self.client.update_run if status == "RUNNING" else self.client.set_terminated
            update(self.state["run_id"], status)
            self.status = status

    def _open(self) -> None:
        for name, value in _QUIET.items():
            os.environ.setdefault(name, value)
        import mlflow

        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.ERROR)
        with filelock.FileLock(self.lock):  # two processes cannot create one database
            client = mlflow.MlflowClient(self.uri)
            experiment = self._experiment(client)

        path, server = self.run.file("tracking.json"), formats.digest(self.uri)  # a URI may hold a password
        self.state = storage.read_json(path) if storage.exists(path) else {}
        known = self.state.get("server") == server and client.search_runs(
            [experiment], f"attributes.run_id = '{self.state['run_id']}'"
        )
        if not known:
            record = self.run.record()
            tags = {"recipe": record["recipe"]["name"], "dataset": record["dataset"], "folder": self.run.path}
            created = client.create_run(experiment, tags=tags, run_name=posixpath.basename(self.run.path))
            self.state = {"server": server, "run_id": created.info.run_id, "sent": []}
            storage.write_json(path, self.state)
        self.client = client

    def _experiment(self, client: Any) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "cvgl_ray"
        if experiment := client.get_experiment_by_name(name):
            return experiment.experiment_id
        return client.create_experiment(name, self.artifacts)

    def _once(self, item: str, send: Callable[..., None], *arguments: Any) -> None:
        if item not in self.state["sent"]:
            send(*arguments)
            self.state["sent"].append(item)
            storage.write_json(self.run.file("tracking.json"), self.state)

    def _send_recipe(self) -> None:
        from mlflow.entities import Param

        identity = flatten(self.run.record()["identity"])
        params = [Param(key.removeprefix("stages."), str(value)) for key, value in identity.items()]
        self.client.log_batch(self.state["run_id"], params=params)
        self._send_file(self.run.file("recipe.yaml"), None)
        for view in ("queries", "references"):  # the names behind the ids in the selections
            self._send_file(self.run.file("data", "train", f"{view}.parquet"), "selections")

    def _send_epoch(self, stage: str, row: dict[str, Any]) -> None:
        epoch = row["epoch"]
        if storage.exists(path := selections.path_of(self.run.stage(stage), epoch)):
            self._send_file(path, f"selections/{stage}")
        metrics = epoch_metrics(self.run.stage(stage), self.truth, row)
        self._send_metrics({f"{stage}/{name}": value for name, value in metrics.items() if name != "epoch"}, epoch)

    def _send_score(self, stage: str, step: int, score: dict[str, Any]) -> None:
        self._send_file(self.run.score_file(stage), "scores")
        self._send_metrics({f"test/{name}": value for name, value in score["metrics"].items()}, step)

    def _send_metrics(self, metrics: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        legal = {name.replace("@", "_at_").replace("%", "_percent"): value for name, value in metrics.items()}
        self.client.log_batch(self.state["run_id"], [Metric(name, value, now, step) for name, value in legal.items()])

    def _send_file(self, path: str, folder: str | None) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            local = storage.join(scratch, posixpath.basename(path)) if storage.is_s3(path) else path
            if local != path:
                storage.write_bytes(local, storage.read_bytes(path))
            self.client.log_artifact(self.state["run_id"], local, folder)
