"""One long-lived Ray Train group that runs a function on every worker, and is started anew if it loses one.

The driver does the restarting, as Ray Train would also repeat a mistake in the input, and with the same workers.
"""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.exceptions import RayTrainError, WorkerGroupStartupTimeoutError

from cvgl_ray import collectives
from cvgl_ray.data.feed import decode_on_threads
from cvgl_ray.errors import CvglError, Paused, TrainingError
from cvgl_ray.runs.worker import Worker
from cvgl_ray.runtime import process
from cvgl_ray.runtime.board import INTERVAL_S, Board, Poster
from cvgl_ray.runtime.decoding import decode_on_cluster
from cvgl_ray.runtime.recovery import Recovery
from cvgl_ray.runtime.rendezvous import torch_config
from cvgl_ray.runtime.team import Team, node_cpus, on_node, require_visible, total

T = TypeVar("T")
Progress = Callable[[str, str, float], None]

_FEW_IMAGES = 256  # decoded by the worker itself, sooner than a Ray Data pass would start
_LARGE_STEP_PIXELS = 1_400_000  # from which ConvNeXt-Tiny has tensors of 64 MB
_PAUSE_S = 60  # to finish a step and write a checkpoint
# A dead process or node, or what that makes a collective or CUDA raise on the others.
_LOSS = RayTrainError | ray.exceptions.RayError | RuntimeError | ConnectionError

_log = logging.getLogger(__name__)


def run_on_workers(
    work: Callable[[Worker], T], team: Team, needs: list[str], progress: Progress, step_pixels: int = 0
) -> T:
    """Rank 0's result. `needs` are files that every node must be able to see.

    `work` is run again, maybe by another number of workers, after a loss and when the team can grow.
    `step_pixels` are those of one view of a training batch.
    """
    recovery, furthest = Recovery(team, needs), dict[str, float]()

    def note(task: str, activity: str, done: float) -> None:
        if done > furthest.get(task, 0):
            furthest[task] = done
            recovery.note_progress()
        progress(task, activity, done)

    while True:
        try:
            return _attempt({"work": ray.put(work), "needs": needs, "step_pixels": step_pixels}, recovery, note)
        except ray.train.TrainingFailedError as error:
            causes = _causes_of(error)
            if any(isinstance(cause, Paused) for cause in causes):
                recovery.regroup()
                continue
            if not furthest and isinstance(causes[0], WorkerGroupStartupTimeoutError) and not recovery.losses:
                raise process.not_started(team) from None
            if final := _final(causes, error):
                raise final from None
            recovery.replace_lost(error)


def _attempt(config: dict[str, Any], recovery: Recovery, progress: Progress) -> Any:
    here = on_node(ray.get_runtime_context().get_node_id())  # so that it is not lost with a worker's node
    board = Board.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, contextlib.ExitStack() as stack:
        trainer = _trainer(config | {"board": board}, recovery.team, scratch)
        fitted = in_background(trainer.fit)  # in the main thread, Ray would turn Ctrl-C into exit code 0
        can_grow = None
        try:
            while True:
                done = wait([fitted], INTERVAL_S).done
                events, warnings = ray.get(board.take.remote())
                for warning in warnings:
                    _log.warning(warning)
                for event in events:
                    progress(*event)
                if done:
                    return fitted.result().return_value
                if events:  # and not before, or the watch would take the GPUs that the team is waiting for
                    can_grow = can_grow or stack.enter_context(recovery.watching())
                    if can_grow():
                        board.pause.remote()
        finally:
            if not fitted.done():
                _log.warning("Stopping the workers after their current step.")
                board.pause.remote()  # rank 0 stops, and Ray Train then stops the others
            try:
                wait([fitted], _PAUSE_S)
            finally:
                ray.kill(board)


def _trainer(config: dict[str, Any], team: Team, scratch: str) -> Any:
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # it would hold a restart until the node is gone
    # The work runs on a second thread, whose own heap maps and faults in each tensor of over 64 MB anew. With one heap
    # those are reused, but threads that make many small tensors queue for it.
    one_heap = not team.on_gpus and config["step_pixels"] / team.workers >= _LARGE_STEP_PIXELS
    return TorchTrainer(
        _work,
        train_loop_config=config,
        torch_config=torch_config(scratch),
        scaling_config=ray.train.ScalingConfig(
            num_workers=team.workers,
            use_gpu=team.on_gpus,
            resources_per_worker={"GPU": 1} if team.on_gpus else {"CPU": process.RESERVED_CPUS},
            placement_strategy="PACK" if team.on_gpus else "SPREAD",
        ),
        run_config=ray.train.RunConfig(
            name=f"cvgl-{uuid.uuid4().hex[:8]}",
            storage_path=scratch,  # checkpoints are ours, not Ray's
            worker_runtime_env={"env_vars": {"MALLOC_ARENA_MAX": "1"}} if one_heap else None,
            failure_config=ray.train.FailureConfig(  # type: ignore[call-arg]
                controller_failure_limit=0, max_preemption_failures=0
            ),
        ),
    )


def _work(config: dict[str, Any]) -> Any:
    context, device = ray.train.get_context(), ray.train.torch.get_device()
    process.set_up(context.get_local_world_size())
    require_visible(config["needs"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    tasks = max(1, total("CPU") // context.get_world_size())
    # Ray Data divides each node's CPUs among all the workers, and rounds down.
    crowded = context.get_world_size() > max(node_cpus(), default=0)

    def decode(paths: list[str], size: tuple[int, int]) -> Iterator[np.ndarray]:
        few = crowded or len(paths) <= _FEW_IMAGES
        return decode_on_threads(paths, size) if few else decode_on_cluster(paths, size, tasks=tasks)

    # A pass that is drawn out over an epoch's steps costs more than it brings, unless it reaches nodes with no worker.
    spare_nodes = len(node_cpus()) > len(set(collectives.gather_objects(ray.get_runtime_context().get_node_id())))
    worker = Worker(device, context.get_local_world_size(), decode, decode if spare_nodes else decode_on_threads)
    if collectives.rank() == 0:
        poster = Poster(config["board"])
        logging.getLogger("cvgl_ray").addHandler(poster)
        worker = replace(worker, progress=poster)
    result = ray.get(config["work"])(worker)
    collectives.barrier()
    return result if collectives.rank() == 0 else None


def in_background(function: Callable[[], T]) -> Future[T]:
    """A daemon thread, unlike an executor's, cannot keep an interrupted process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _causes_of(error: ray.train.TrainingFailedError) -> list[BaseException]:
    failures = [*getattr(error, "worker_failures", {}).values()] or [getattr(error, "controller_failure", error)]
    return [getattr(failure, "_base_exc", failure) for failure in failures]  # Ray wraps each with its traceback


def _final(causes: list[BaseException], error: Exception) -> BaseException | None:
    """What to tell the user, if new workers would fail in the same way."""
    for cause in causes:
        if isinstance(cause, torch.OutOfMemoryError):
            return TrainingError(
                "A worker ran out of memory. Run the command again with speed.micro_batch=4 or speed.embed_batch=16: "
                f"it resumes, and the result does not depend on either.\n{str(cause).splitlines()[0]}"
            )
        if isinstance(cause, CvglError | OSError) and not isinstance(cause, _LOSS):
            return cause
    if all(isinstance(cause, _LOSS) for cause in causes):
        return None
    return TrainingError(f"A worker failed. The same command resumes from the last checkpoint.\n{error}")
