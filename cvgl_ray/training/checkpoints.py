"""A stage's whole state after an epoch. Schedules and random numbers are functions of the epoch, so need no storing."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import safetensors.torch
import torch

from cvgl_ray import formats, storage
from cvgl_ray.errors import InputError
from cvgl_ray.models.weights import serialize
from cvgl_ray.training.stage import Stage

History = list[dict[str, Any]]
"""The metrics of each finished epoch."""

_RECORD, _TENSORS = "checkpoint.json", "state.safetensors"
_KEPT = 2  # the one before the newest is the fallback if that is damaged


def folder_of(stage: Stage) -> str:
    return storage.join(stage.context.folder, "checkpoints")


def snapshot(stage: Stage) -> bytes:
    tensors = {f"modules/{name}": tensor for name, tensor in stage.modules.state_dict().items()}
    for number, optimizer in enumerate(stage.optimizers):
        for index, values in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer{number}/{index}/{name}": tensor for name, tensor in values.items()}
    return serialize(tensors | {f"state/{name}": torch.tensor(array) for name, array in stage.state.items()})


def write(root: str, tensors: bytes, history: History) -> None:
    folder = storage.join(root, f"{len(history):05d}")
    storage.write_bytes(storage.join(folder, _TENSORS), tensors)
    fields = {"fingerprint": formats.digest(tensors), "history": history}
    formats.write_record(storage.join(folder, _RECORD), "checkpoint", fields)
    for name in storage.list_folders(root):
        if int(name) <= len(history) - _KEPT:
            storage.remove(storage.join(root, name))


def restore(stage: Stage) -> History:
    """Load the newest whole checkpoint into `stage`, and return the history up to it: empty if there is none."""
    for name in reversed(storage.list_folders(folder_of(stage))):
        folder = storage.join(folder_of(stage), name)
        try:
            record = formats.read_record(storage.join(folder, _RECORD), "checkpoint")
            data = storage.read_bytes(storage.join(folder, _TENSORS))
        except (FileNotFoundError, InputError):
            continue
        if formats.digest(data) == record["fingerprint"]:
            _load(stage, safetensors.torch.load(data))
            return record["history"]
    return []


def _load(stage: Stage, tensors: dict[str, torch.Tensor]) -> None:
    groups: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor
    stage.modules.load_state_dict(groups["modules"])
    stage.state.update({name: tensor.numpy().copy() for name, tensor in groups["state"].items()})
    for number, optimizer in enumerate(stage.optimizers):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in groups[f"optimizer{number}"].items():
            index, _, name = key.partition("/")
            parameter = parameters[int(index)]
            # Fused optimisers walk raw memory, so a moment needs its parameter's channels-last strides.
            state[int(index)][name] = tensor if name == "step" else torch.empty_like(parameter).copy_(tensor)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
