"""How many workers a cluster can give, and what each checks on its node. Imports no torch, so a driver need not."""

from __future__ import annotations

import os
from dataclasses import dataclass

import ray

from cvgl_ray import storage
from cvgl_ray.data.decode import file_of
from cvgl_ray.errors import InputError


@dataclass(frozen=True)
class Team:
    workers: int
    on_gpus: bool

    def __str__(self) -> str:
        return f"{self.workers} {'GPU' if self.on_gpus else 'CPU'} worker{'s' * (self.workers > 1)}"


def choose_team(workers: int | None) -> Team:
    """By default a worker for each GPU, or for each node if there are none."""
    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0))
    most = gpus or int(resources.get("CPU", 0))
    if not 1 <= (workers or 1) <= most:
        raise InputError(f"--workers {workers or 1}: the cluster has {most} {'GPUs' if gpus else 'CPUs and no GPU'}.")
    return Team(workers or gpus or len(node_cpus()), gpus > 0)


def node_cpus() -> list[int]:
    """The CPUs of each living node that has any."""
    return [cpus for node in ray.nodes() if node["Alive"] and (cpus := int(node["Resources"].get("CPU", 0)))]


def cpus_here() -> int:
    node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    return min(int(node["Resources"].get("CPU", 1)), os.cpu_count() or 1)


def require_visible(paths: list[str]) -> None:
    for path in map(file_of, paths):
        if not storage.exists(path):
            raise InputError(
                f"The node {ray.util.get_node_ip_address()} cannot see {path}. On a cluster, the data and the output "
                "must be on S3 or on a file system that every node mounts at the same path."
            )
