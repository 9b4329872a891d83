"""Exact two-way neighbours: ours beside dense NumPy, two chunked torch passes and FAISS flat.

python -m benchmarks.neighbors --queries 35532 --width 8192
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.speed.bench import timed
from cvgl_ray.search.exact import neighbors
from cvgl_ray.search.screen import screening_dtype

OneWay = Callable[[torch.Tensor, int], np.ndarray]
"""The ids of so many best neighbours of some vectors, in a collection that it was made for."""

CHUNK = 1024
KINDS = ("random", "crowded")
CHECKED_ROWS = 256
PRECISIONS = {"ours": None, "ours-float32": torch.float32}
"""The second is what is left of the ratio without half precision."""


def descriptors(kind: str, queries: int, references: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Unit vectors. Crowded ones are like an untrained network's: all scores near 0.95, and few strong directions.

    Matched ones are crowded too, and query i resembles reference i, some closely and some hardly at all.
    """
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(queries + references, width, generator=generator)
    if kind == "matched":
        likeness = torch.empty(queries, 1).uniform_(0.33, 0.75, generator=generator)
        vectors[:queries].mul_((1 - likeness**2).sqrt()).addcmul_(vectors[queries:], likeness)
    if kind != "random":
        shared, query_view, reference_view = F.normalize(torch.randn(3, width, generator=generator), dim=1)
        vectors *= 0.2 * F.normalize(torch.arange(1.0, width + 1) ** -0.5, dim=0)
        vectors[:queries] += shared + 0.2 * query_view
        vectors[queries:] += shared + 0.2 * reference_view
    vectors /= torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return vectors[:queries], vectors[queries:]


def dense_numpy(right: torch.Tensor) -> OneWay:
    """UCVGL's way: each direction's whole matrix on the host, and its arg-max. It is spared its runners-up."""
    gallery = right.cpu().numpy()
    return lambda left, k: (left.cpu().numpy() @ gallery.T).argmax(1)[:, None]


def chunked_torch(right: torch.Tensor) -> OneWay:
    return lambda left, k: torch.cat([(part @ right.T).topk(k).indices for part in left.split(CHUNK)]).cpu().numpy()


def faiss_flat(right: torch.Tensor) -> OneWay:
    import faiss

    index: faiss.Index = faiss.IndexFlatIP(right.shape[1])
    if right.is_cuda and faiss.get_num_gpus():
        index = faiss.index_cpu_to_gpu(_gpu_resources(), right.device.index, index)
    index.add(right.cpu().numpy())
    return lambda left, k: index.search(left.cpu().numpy(), k)[1]


@functools.cache
def _gpu_resources() -> object:
    import faiss

    return faiss.StandardGpuResources()


BASELINES = {"numpy": dense_numpy, "torch": chunked_torch, "faiss": faiss_flat}


def available() -> list[str]:
    return [name for name in (*PRECISIONS, *BASELINES) if name != "faiss" or importlib.util.find_spec("faiss")]


def shortfall(left: torch.Tensor, right: torch.Tensor, ids: np.ndarray) -> float:
    """The most by which a returned neighbour scores below the float64 brute force's, over a sample of rows."""
    rows = np.linspace(0, len(ids) - 1, min(len(ids), CHECKED_ROWS)).astype(np.int64)
    sample = left[rows].double()
    truth = torch.cat([sample @ part.double().T for part in right.split(CHUNK)], dim=1).cpu()
    return float((truth.topk(ids.shape[1]).values - truth.gather(1, torch.from_numpy(ids[rows]))).abs().max())


def measure(
    method: str, queries: torch.Tensor, references: torch.Tensor, k: int, k_back: int, repeats: int, share: float
) -> tuple[float, float]:
    """The best time in seconds, and the error of the result. A baseline searches for a `share` of the rows."""

    def one_way(left: torch.Tensor, right: torch.Tensor, count: int) -> tuple[float, np.ndarray]:
        setting_up, search = timed(lambda: BASELINES[method](right))
        rows = math.ceil(share * len(left))
        seconds, ids = timed(lambda: search(left[:rows], count))
        return setting_up + seconds * len(left) / rows, ids

    def both_ways(left: torch.Tensor, right: torch.Tensor) -> tuple[float, np.ndarray, np.ndarray]:
        if method in PRECISIONS:
            seconds, found = timed(lambda: neighbors(left, right, k, k_back, precision=PRECISIONS[method]))
            return seconds, found.ids, found.back_ids
        (forward, ids), (back, back_ids) = one_way(left, right, k), one_way(right, left, k_back)
        return forward + back, ids, back_ids

    both_ways(queries[:CHUNK], references[:CHUNK])
    seconds, ids, back_ids = min((both_ways(queries, references) for _ in range(repeats)), key=lambda run: run[0])
    return seconds, max(shortfall(queries, references, ids), shortfall(references, queries, back_ids))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--queries", type=int, default=8884)
    parser.add_argument("--references", type=int, help="as many as the queries by default")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--k", type=int, default=5)
    parser.add_argument("--k-back", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--methods", nargs="+", choices=available(), default=available(), help="the first is 1.00")
    parser.add_argument("--share", type=float, default=1, help="of the rows that a baseline is timed on")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, help="also write the figures to this JSON file")
    options = parser.parse_args(arguments)
    shape = options.queries, options.references or options.queries, options.width

    hardware = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "CPU"
    hardware += f", threads: {torch.get_num_threads()}, screen: {screening_dtype(options.device)}"
    print(f"{shape[0]:,} x {shape[1]:,} x {shape[2]:,}, k = {options.k}, k_back = {options.k_back}; {hardware}")
    print(f"{'descriptors':<12}{'method':<14}{'seconds':>10}{'ratio':>8}{'error':>10}")
    results = []
    for kind in options.kinds:
        queries, references = (side.to(options.device) for side in descriptors(kind, *shape))
        first = None
        for name in options.methods:
            seconds, error = measure(
                name, queries, references, options.k, options.k_back, options.repeats, options.share
            )
            first = first or seconds
            print(f"{kind:<12}{name:<14}{seconds:>10.4f}{seconds / first:>8.2f}{error:>10.1e}", flush=True)
            results.append({"descriptors": kind, "method": name, "seconds": seconds, "error": error})
        del queries, references
    if options.out:
        report = {"shape": shape, "k": options.k, "k_back": options.k_back, "hardware": hardware, "results": results}
        options.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
