"""How the workers of a process group find each other."""

from __future__ import annotations

import ipaddress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch.distributed as dist
from ray.train.torch import TorchConfig
from ray.train.torch.config import _TorchBackend


def torch_config(scratch: str) -> TorchConfig:
    """Through a file in `scratch` on a one-machine cluster, and otherwise as Ray Train does it.

    Torch's TCP store listens on every interface, and asks the name server about each address, even loopback.
    """
    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        return _FileConfig(init_method=Path(scratch, "rendezvous").as_uri())
    return TorchConfig()


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_join, backend_config.backend, backend_config.init_method)


@dataclass
class _FileConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_FileBackend]:
        return _FileBackend


def _join(backend: str, uri: str) -> None:
    context = ray.train.get_context()
    dist.init_process_group(backend, uri, world_size=context.get_world_size(), rank=context.get_world_rank())
