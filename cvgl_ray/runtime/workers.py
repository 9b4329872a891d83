"""One long-lived Ray Train group that runs a function on every worker, and reports its progress to the driver."""

from __future__ import annotations

import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy as np
import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer

from cvgl_ray import collectives, hardware
from cvgl_ray.data.feed import decode_on_threads
from cvgl_ray.errors import CvglError, InputError, TrainingError
from cvgl_ray.runs.worker import Worker
from cvgl_ray.runtime.decoding import decode_on_cluster
from cvgl_ray.runtime.rendezvous import torch_config
from cvgl_ray.runtime.team import Team, cpus_here, require_visible

T = TypeVar("T")
Progress = Callable[[str, str, float], None]

_FEW_IMAGES = 256  # decoded by the worker itself, sooner than a Ray Data pass would start
_INTERVAL_S = 0.25


def run_on_workers(work: Callable[[Worker], T], team: Team, needs: list[str], progress: Progress) -> T:
    """Rank 0's result. `needs` are files that every worker must be able to see."""
    board = _Board.remote()  # type: ignore[attr-defined]
    cpus = {"CPU": 0.01}  # reserving whole CPUs would leave none for Ray Data, and hang
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # checkpoints are ours, not Ray's
        trainer = TorchTrainer(
            _work,
            train_loop_config={"work": ray.put(work), "board": board, "needs": needs},
            torch_config=torch_config(scratch),
            scaling_config=ray.train.ScalingConfig(
                num_workers=team.workers,
                use_gpu=team.on_gpus,
                resources_per_worker={"GPU": 1} if team.on_gpus else cpus,
                placement_strategy="PACK" if team.on_gpus else "SPREAD",
            ),
            run_config=ray.train.RunConfig(
                name=f"cvgl-{uuid.uuid4().hex[:8]}",
                storage_path=scratch,
                failure_config=ray.train.FailureConfig(controller_failure_limit=0),  # type: ignore[call-arg]
            ),
        )
        fitted = _in_background(trainer.fit)  # in the main thread, Ray would turn Ctrl-C into exit code 0
        try:
            while True:
                done = wait([fitted], _INTERVAL_S).done
                for event in ray.get(board.take.remote()):
                    progress(*event)
                if done:
                    return fitted.result().return_value  # type: ignore[attr-defined]
        except ray.train.TrainingFailedError as error:
            raise _cause_of(error, team) from None
        finally:
            ray.kill(board)  # rank 0 stops when it finds the board gone, and Ray Train then stops the others
            wait([fitted], 30)


@ray.remote(num_cpus=0)
class _Board:
    """Holds the latest progress of each task until the driver takes it."""

    def __init__(self) -> None:
        self.latest: dict[str, tuple[str, str, float]] = {}

    def post(self, task: str, activity: str, done: float) -> None:
        self.latest[task] = (task, activity, done)

    def take(self) -> list[tuple[str, str, float]]:
        events, self.latest = list(self.latest.values()), {}
        return events


class _Poster:
    def __init__(self, board: Any) -> None:
        self.board, self.last, self.last_time = board, None, 0.0

    def __call__(self, task: str, activity: str, done: float) -> None:
        if collectives.rank() == 0 and (done >= 1 or time.monotonic() - self.last_time > _INTERVAL_S):
            self.flush()
            self.last, self.last_time = self.board.post.remote(task, activity, done), time.monotonic()

    def flush(self) -> None:
        if self.last is not None:
            ray.get(self.last)


def _work(config: dict[str, Any]) -> Any:
    context, device = ray.train.get_context(), ray.train.torch.get_device()
    require_visible(config["needs"])
    torch.set_num_threads(max(1, cpus_here() // context.get_local_world_size()))  # Ray starts a worker with one
    hardware.keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    tasks = max(1, int(ray.cluster_resources().get("CPU", 1)) // context.get_world_size())

    def decode(paths: list[str], size: tuple[int, int]) -> Iterator[np.ndarray]:
        few = len(paths) <= _FEW_IMAGES
        return decode_on_threads(paths, size) if few else decode_on_cluster(paths, size, tasks=tasks)

    poster = _Poster(config["board"])
    result = ray.get(config["work"])(Worker(device, context.get_local_world_size(), decode, poster))
    poster.flush()
    collectives.barrier()
    return result if collectives.rank() == 0 else None


def _in_background(function: Callable[[], T]) -> Future[T]:
    """A daemon thread, unlike an executor's, cannot keep an interrupted process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _cause_of(error: ray.train.TrainingFailedError, team: Team) -> Exception:
    if isinstance(error, ray.train.ControllerError):
        return InputError(f"Ray could not start {team}. Are the resources in use by another job?\n{error}")
    for failure in getattr(error, "worker_failures", {}).values():
        cause = getattr(failure, "_base_exc", failure)  # Ray wraps the exception together with its traceback
        if isinstance(cause, CvglError | OSError):
            return cause
        if isinstance(cause, torch.OutOfMemoryError):
            return TrainingError(
                "A worker ran out of memory. Run the command again with speed.micro_batch=4 or speed.embed_batch=16: "
                f"it resumes, and the result does not depend on either.\n{str(cause).splitlines()[0]}"
            )
    return TrainingError(f"A worker failed. The same command resumes from the last checkpoint.\n{error}")
