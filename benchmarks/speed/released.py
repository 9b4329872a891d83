"""Embedding and an epoch as UCVGL's and Sample4Geo's released code do them, written from their settings.

Left out, to their advantage: DDP and its search for unused parameters, UCVGL's debug mode and its quadratic rebuilding
of the pair list, and the overhead of Albumentations, whose OpenCV calls are made directly.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import safetensors.torch
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from cvgl_ray.models.stored import WEIGHTS, StoredModel

EMBED_BATCH = 128
_CHUNK = 1000


@dataclass(frozen=True)
class Way:
    name: str
    dtype: torch.dtype
    """Of autocast, which float32 switches off."""
    loaders: int
    """At most; never more than there are cores."""
    mines_on_host: bool

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)


def ways(device: torch.device) -> list[Way]:
    """Sample4Geo's autocast does nothing on a CPU. There, the second way shows what precision alone gives."""
    ucvgl = Way("UCVGL's", torch.float32, 16, mines_on_host=True)
    if device.type == "cuda":
        loaders = {"Sample4Geo's": 4, "Sample4Geo's with a loader a core": 32}
        return [ucvgl, *(Way(name, torch.float16, count, mines_on_host=False) for name, count in loaders.items())]
    return [ucvgl, Way("UCVGL's with bfloat16 autocast", torch.bfloat16, 16, mines_on_host=True)]


class Branch(nn.Module):
    """One view of a stored model, as plain timm layers. SAFA's heads are one batched product, not UCVGL's loop."""

    def __init__(self, model: StoredModel, view: str) -> None:
        super().__init__()
        shape, key = model.architecture, "shared" if model.architecture.shared else view
        sized = {"img_size": shape.query_size} if timm.get_pretrained_cfg(shape.backbone).fixed_input_size else {}
        self.net = timm.create_model(shape.backbone, num_classes=0, drop_path_rate=shape.drop_path, **sized)
        tensors = safetensors.torch.load_file(Path(model.folder, WEIGHTS))
        self.net.load_state_dict({name: tensors[f"backbones.{key}.net.{name}"] for name in self.net.state_dict()})
        names = ("squeeze.weight", "squeeze.bias", "expand.weight", "expand.bias") if shape.head == "safa" else ()
        self.safa = nn.ParameterList(tensors[f"heads.{key}.{name}"] for name in names)
        self.side = shape.query_size[0]
        self.mean, self.std = (np.float32(self.net.pretrained_cfg[key]) * 255 for key in ("mean", "std"))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if not self.safa:
            return F.normalize(self.net(images).float(), dim=1)
        cells = self.net.forward_features(images).flatten(2).transpose(1, 2)
        squeeze, squeeze_bias, expand, expand_bias = self.safa
        attention = (cells.amax(2) @ squeeze + squeeze_bias) @ expand + expand_bias
        return F.normalize((attention.transpose(0, 1) @ cells).flatten(1).float(), dim=1)


class Files(Dataset):
    """Rows of one path, or of a panorama's and an overhead image's, which are augmented. Decoded at every use."""

    def __init__(self, rows: list[tuple[str, ...]], branch: Branch) -> None:
        self.rows, self.side, self.mean, self.scale = rows, branch.side, branch.mean, 1 / branch.std

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> tuple[list[torch.Tensor], int]:
        images = [cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB) for path in self.rows[row]]
        images = [cv2.resize(image, (self.side, self.side), interpolation=cv2.INTER_LINEAR) for image in images]
        if len(images) == 2:
            images = _augment_pair(*images, np.random.default_rng(row))
        return [torch.from_numpy((image - self.mean) * self.scale).permute(2, 0, 1) for image in images], row


def embed(branch: Branch, paths: list[str], way: Way, device: torch.device, batch: int = EMBED_BATCH) -> torch.Tensor:
    loader = _load(Files([(path,) for path in paths], branch.eval()), way, device, batch, training=False)
    with torch.no_grad(), way.autocast(device):
        return torch.cat([branch(images).to("cpu" if way.mines_on_host else device) for (images,), _ in loader])


class Trainer:
    """UCVGL's pseudo-label stage, once enough panoramas have a pair for all of them to be trained on."""

    def __init__(self, model: StoredModel, way: Way, device: torch.device, batch: int, embed_batch: int) -> None:
        self.way, self.device, self.batch, self.embed_batch = way, device, batch, embed_batch
        self.branches = nn.ModuleList([Branch(model, "query"), Branch(model, "reference")]).to(device)
        self.log_scale = nn.Parameter(torch.tensor(-math.log(0.07), device=device))
        self.optimizer = torch.optim.AdamW([*self.branches.parameters(), self.log_scale], 1e-4)
        self.scaler = torch.amp.GradScaler(device.type, enabled=way.dtype == torch.float16)

    def epoch(self, queries: list[str], references: list[str], checkpoint: Path) -> tuple[int, int]:
        """Embed, select, train and save. Returns the numbers of pairs found and of steps taken."""
        ground, overhead = (
            embed(branch, paths, self.way, self.device, self.embed_batch)
            for branch, paths in zip(self.branches, (queries, references), strict=True)
        )
        partners, labelled = _mutual(ground, overhead, self.way.mines_on_host)
        partners[~labelled] = np.random.default_rng(0).integers(len(references), size=(~labelled).sum())
        rows = [(query, references[partner]) for query, partner in zip(queries, partners, strict=True)]
        flags, steps = torch.from_numpy(labelled).to(self.device), 0
        self.branches.train()
        for images, ids in _load(Files(rows, self.branches[0]), self.way, self.device, self.batch, training=True):
            self._step(images, flags[ids])
            steps += 1
        torch.save({"model": self.branches.state_dict(), "optimizer": self.optimizer.state_dict()}, checkpoint)
        return int(labelled.sum()), steps

    def _step(self, images: list[torch.Tensor], labelled: torch.Tensor) -> None:
        targets = torch.where(labelled, torch.arange(self.batch, device=self.device), self.batch)
        with self.way.autocast(self.device):
            ground, overhead = (branch(view) for branch, view in zip(self.branches, images, strict=True))
            logits = self.log_scale.exp() * ground @ overhead.T
            loss = sum(F.cross_entropy(F.pad(s, (0, 1)), targets, label_smoothing=0.1) for s in (logits, logits.T)) / 2
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


def _load(files: Files, way: Way, device: torch.device, batch: int, *, training: bool) -> Iterator[tuple]:
    torch.backends.cudnn.benchmark = True
    cv2.setNumThreads(0)  # the loader's processes are the parallelism
    loader = DataLoader(
        files,
        batch,
        shuffle=training,
        drop_last=training,
        num_workers=min(way.loaders, os.cpu_count() or 1),
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork",
    )
    for images, rows in loader:
        yield [view.to(device, non_blocking=True) for view in images], rows.to(device, non_blocking=True)


def _mutual(ground: torch.Tensor, overhead: torch.Tensor, on_host: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each panorama's best overhead image, and whether the choice is mutual. At a threshold of 0 no margin counts."""

    def best(left: torch.Tensor, right: torch.Tensor) -> np.ndarray:
        if on_host:
            return (left.numpy() @ right.numpy().T).argmax(1)
        return torch.cat([(part @ right.T).argmax(1) for part in left.split(_CHUNK)]).cpu().numpy()

    forward, back = best(ground, overhead), best(overhead, ground)
    return forward, back[forward] == np.arange(len(forward))


def _augment_pair(ground: np.ndarray, overhead: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    side = len(ground)
    if rng.random() < 0.5:
        matrix = cv2.getRotationMatrix2D((side / 2, side / 2), 0, rng.uniform(0.9, 1.1))
        matrix[:, 2] += rng.uniform(-0.0625, 0.0625, 2) * side
        overhead = cv2.warpAffine(overhead, matrix, (side, side))
    ground, overhead = _spoil(ground, 0.5, rng), _spoil(overhead, 0.4, rng)
    if rng.random() < 0.5:
        ground, overhead = cv2.flip(ground, 1), cv2.flip(overhead, 1)
    if rng.random() < 0.5:
        turns = int(rng.integers(1, 4))
        ground, overhead = np.roll(ground, -turns * side // 4, 1), np.ascontiguousarray(np.rot90(overhead, turns))
    return [ground, overhead]


def _spoil(image: np.ndarray, grid_ratio: float, rng: np.random.Generator) -> np.ndarray:
    side, chance = len(image), rng.random()
    if chance < 0.25:
        rows, columns = (np.arange(side) * 10 / side + rng.random((2, 1))) % 1 < grid_ratio
        image[np.ix_(rows, columns)] = 0
    elif chance < 0.5:
        for height, width in (rng.uniform(0.1, 0.2, (rng.integers(10, 26), 2)) * side).astype(int):
            top, left = rng.integers([side - height, side - width])
            image[top : top + height, left : left + width] = 0
    if rng.random() < 0.8:
        brightness, contrast, saturation = rng.uniform(0.6, 1.4, 3)
        image = cv2.addWeighted(image, brightness * contrast, image, 0, _grey(image)[::8].mean() * (1 - contrast))
        hsv = cv2.cvtColor(cv2.addWeighted(image, saturation, _grey(image), 1 - saturation, 0), cv2.COLOR_RGB2HSV)
        hsv[..., 0] = cv2.LUT(hsv[..., 0], ((np.arange(256) + rng.integers(-18, 19)) % 180).astype(np.uint8))
        image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    if rng.random() < 0.2:
        image = _grey(image)
    return cv2.GaussianBlur(image, (3, 3), 0) if rng.random() < 0.5 else image


def _grey(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
