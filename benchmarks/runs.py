"""What the training benchmarks share: running `cvgl train` as a user does, and saying what it ran on."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import torch

from cvgl_ray import hardware
from cvgl_ray.runs.folder import RunFolder

ROOT = Path(__file__).parents[1]


def machine() -> str:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{os.cpu_count()} cores, {platform.machine()}"
    return f"{name}, {hardware.fast_dtype(device)}, torch {torch.__version__}"


def run(*arguments: object, storage: Path) -> float:
    """The seconds that a Python program took, start-up and all. Runs that share `storage` share their stages."""
    environment = os.environ | {"CVGL_STORAGE": str(storage), "CVGL_CACHE": str(storage / "cache")}
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], env=environment, check=True, stdout=sys.stderr)
    return time.perf_counter() - started


def train(method: str, out: Path, *arguments: object, storage: Path) -> tuple[RunFolder, float]:
    return RunFolder(str(out)), run(ROOT / "jobs" / f"train_{method}.py", "--out", out, *arguments, storage=storage)


def stage_seconds(folder: RunFolder, stage: str) -> float:
    return sum(epoch["plan_seconds"] + epoch["train_seconds"] for epoch in folder.history(stage))
