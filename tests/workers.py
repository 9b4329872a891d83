"""Run a function in a real process group, on loopback."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes


def run_workers(world_size: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Each rank's `function(*args)`, from `world_size` gloo processes. One rank's failure stops them all.

    `function` must be defined at the top of a module. Arguments and results are pickled.
    """
    multiprocessing.set_forkserver_preload(["torch", "torch.distributed"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Plain pickle copies tensors; multiprocessing's own would make the ranks share their memory.
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        start_processes(_work, (world_size, folder), nprocs=world_size, start_method="forkserver")
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(world_size)]


def _work(rank: int, world_size: int, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    function, args = pickle.loads((folder / "call").read_bytes())
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size, timeout=timedelta(minutes=2)
    )
    result = function(*args)
    (folder / f"result-{rank}").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
