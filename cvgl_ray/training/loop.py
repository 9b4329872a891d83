"""The one loop that runs every stage."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from cvgl_ray import collectives, storage
from cvgl_ray.errors import TrainingError
from cvgl_ray.training import checkpoints
from cvgl_ray.training.checkpoints import History
from cvgl_ray.training.settings import Schedule
from cvgl_ray.training.stage import Stage

_CHECK_EVERY = 20  # steps between looks at the loss, each of which makes the host wait for the GPU


def learning_rate(schedule: Schedule, epoch: int, step: int, steps: int) -> float:
    now = epoch + step / steps
    if now < schedule.warmup_epochs:
        return schedule.lr * min(1, (now + 1 / steps) / schedule.warmup_epochs)
    if schedule.lr_schedule == "cosine_by_epoch":
        now = max(epoch, schedule.warmup_epochs)
    done = (now - schedule.warmup_epochs) / (schedule.epochs - schedule.warmup_epochs)
    match schedule.lr_schedule:
        case "constant":
            return schedule.lr
        case "flat_then_linear":
            return schedule.lr * min(1, 2 - 2 * done)
        case _:
            return schedule.lr * (1 + math.cos(math.pi * done)) / 2


def run_stage(stage: Stage, observe: Callable[[int], dict[str, Any]] = lambda epoch: {}) -> None:
    """Train from the stage's last checkpoint to its end, and have it write its artifact.

    `observe` is called after each epoch. What it returns joins the history, and never reaches the stage.
    """
    if cache := stage.context.engine.feed.cache:
        cache.begin_stage()
    if stage.schedule is not None:
        history = checkpoints.restore(stage)
        collectives.barrier()  # nobody prunes a checkpoint that another worker is still reading
        with ThreadPoolExecutor(1) as writer:
            written: Future | None = None
            for epoch in range(len(history), stage.schedule.epochs):
                history = [*history, _run_epoch(stage, stage.schedule, epoch) | observe(epoch)]
                if collectives.rank() == 0:
                    if written:
                        written.result()
                    written = writer.submit(_record, stage, checkpoints.snapshot(stage), history)
            if written:
                written.result()
        if collectives.rank() == 0:
            storage.write_json(storage.join(stage.context.folder, "history.json"), history)
    stage.finish()


def _record(stage: Stage, tensors: bytes, history: History) -> None:
    checkpoints.write(checkpoints.folder_of(stage), tensors, history)
    storage.write_json(storage.join(stage.context.folder, "history.json"), history)


def _run_epoch(stage: Stage, schedule: Schedule, epoch: int) -> dict[str, float]:
    started = time.perf_counter()
    plan = stage.plan(epoch)
    planned = time.perf_counter()
    totals: dict[str, torch.Tensor] = {}
    for batch in stage.batches(epoch, plan):
        rate = learning_rate(schedule, epoch, batch.step, plan.steps)
        for optimizer in stage.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
        totals = {name: totals.get(name, 0) + value.float() for name, value in stage.step(batch).items()}
        if batch.step % _CHECK_EVERY == 0 or batch.step == plan.steps - 1:
            _require_finite(stage, epoch, "loss", list(totals.values()))
        stage.context.progress(
            f"epoch {epoch + 1}/{schedule.epochs}", (epoch + (batch.step + 1) / plan.steps) / schedule.epochs
        )
    _require_finite(stage, epoch, "model", list(stage.modules.parameters()))
    return {
        "epoch": epoch + 1,
        **{name: total.item() / plan.steps for name, total in totals.items()},
        **plan.metrics,
        "steps": plan.steps,
        "batch": len(plan.sources[0].batches[0]),
        "lr": learning_rate(schedule, epoch, 0, plan.steps),
        "plan_seconds": planned - started,
        "train_seconds": time.perf_counter() - planned,
    }


def _require_finite(stage: Stage, epoch: int, what: str, tensors: list[torch.Tensor]) -> None:
    if not torch.stack([tensor.detach().sum() for tensor in tensors]).isfinite().all():
        name = stage.context.name
        raise TrainingError(
            f"The {what} stopped being finite in epoch {epoch + 1} of {name}. Earlier checkpoints are kept. "
            f"Try a new run with a lower {name}.lr, or with precision=float32."
        )
