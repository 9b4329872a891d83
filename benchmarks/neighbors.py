"""Exact two-way neighbours: ours beside dense NumPy, two chunked torch passes and FAISS flat.

python -m benchmarks.neighbors --queries 35532 --width 8192
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from cvgl_ray.search.exact import neighbors
from cvgl_ray.search.screen import screening_dtype

Ids = tuple[np.ndarray, np.ndarray]
Method = Callable[[torch.Tensor, torch.Tensor, int, int], Ids]

CHUNK = 1024
KINDS = ("random", "crowded")


def descriptors(kind: str, queries: int, references: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Unit vectors. Crowded ones are like an untrained network's: all scores near 0.95, and few strong directions."""
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(queries + references, width, generator=generator)
    if kind == "crowded":
        shared, query_view, reference_view = F.normalize(torch.randn(3, width, generator=generator), dim=1)
        vectors *= 0.2 * F.normalize(torch.arange(1.0, width + 1) ** -0.5, dim=0)
        vectors[:queries] += shared + 0.2 * query_view
        vectors[queries:] += shared + 0.2 * reference_view
    vectors /= torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return vectors[:queries], vectors[queries:]


def ours(queries: torch.Tensor, references: torch.Tensor, k: int, k_back: int) -> Ids:
    found = neighbors(queries, references, k, k_back)
    return found.ids, found.back_ids


def ours_float32(queries: torch.Tensor, references: torch.Tensor, k: int, k_back: int) -> Ids:
    """What is left of the ratio without half precision."""
    found = neighbors(queries, references, k, k_back, precision=torch.float32)
    return found.ids, found.back_ids


def dense_numpy(queries: torch.Tensor, references: torch.Tensor, k: int, k_back: int) -> Ids:
    """UCVGL's way: the whole matrix on the host."""

    def best(scores: np.ndarray, count: int) -> np.ndarray:
        if count == 1:
            return scores.argmax(1)[:, None]
        ids = np.argpartition(scores, -count, axis=1)[:, -count:]
        return np.take_along_axis(ids, np.argsort(-np.take_along_axis(scores, ids, 1), axis=1), 1)

    def in_chunks(scores: np.ndarray, count: int) -> np.ndarray:
        return np.concatenate([best(scores[start : start + CHUNK], count) for start in range(0, len(scores), CHUNK)])

    scores = queries.cpu().numpy() @ references.cpu().numpy().T
    return in_chunks(scores, k), in_chunks(scores.T, k_back)


def chunked_torch(queries: torch.Tensor, references: torch.Tensor, k: int, k_back: int) -> Ids:
    def one_way(left: torch.Tensor, right: torch.Tensor, count: int) -> np.ndarray:
        return torch.cat([(part @ right.T).topk(count).indices for part in left.split(CHUNK)]).cpu().numpy()

    return one_way(queries, references, k), one_way(references, queries, k_back)


def faiss_flat(queries: torch.Tensor, references: torch.Tensor, k: int, k_back: int) -> Ids:
    import faiss

    def one_way(left: torch.Tensor, right: torch.Tensor, count: int) -> np.ndarray:
        index: faiss.Index = faiss.IndexFlatIP(right.shape[1])
        if right.is_cuda and faiss.get_num_gpus():
            index = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), right.device.index, index)
        index.add(right.cpu().numpy())
        return index.search(left.cpu().numpy(), count)[1]

    return one_way(queries, references, k), one_way(references, queries, k_back)


METHODS: dict[str, Method] = {
    "ours": ours,
    "ours-float32": ours_float32,
    "numpy": dense_numpy,
    "torch": chunked_torch,
    "faiss": faiss_flat,
}


def shortfall(left: torch.Tensor, right: torch.Tensor, ids: np.ndarray) -> float:
    """The most by which a returned neighbour scores below the float64 brute force's, over a sample of rows."""
    rows = np.linspace(0, len(left) - 1, min(len(left), 128)).astype(np.int64)
    sample = left[rows].double()
    truth = torch.cat([sample @ part.double().T for part in right.split(CHUNK)], dim=1).cpu()
    return float((truth.topk(ids.shape[1]).values - truth.gather(1, torch.from_numpy(ids[rows]))).abs().max())


def measure(
    method: Method, queries: torch.Tensor, references: torch.Tensor, k: int, k_back: int, repeats: int
) -> tuple[float, float]:
    """The best time in seconds, and the error of the result."""
    method(queries[:CHUNK], references[:CHUNK], k, k_back)
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        ids, back_ids = method(queries, references, k, k_back)
        seconds.append(time.perf_counter() - start)
    return min(seconds), max(shortfall(queries, references, ids), shortfall(references, queries, back_ids))


def main(arguments: list[str] | None = None) -> None:
    available = [name for name in METHODS if name != "faiss" or importlib.util.find_spec("faiss")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--queries", type=int, default=8884)
    parser.add_argument("--references", type=int, help="as many as the queries by default")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--k", type=int, default=5)
    parser.add_argument("--k-back", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--methods", nargs="+", choices=available, default=available, help="ratios are to the first")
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
            seconds, error = measure(METHODS[name], queries, references, options.k, options.k_back, options.repeats)
            first = first or seconds
            print(f"{kind:<12}{name:<14}{seconds:>10.4f}{seconds / first:>8.2f}{error:>10.1e}", flush=True)
            results.append({"descriptors": kind, "method": name, "seconds": seconds, "error": error})
        del queries, references
    if options.out:
        report = {"shape": shape, "k": options.k, "k_back": options.k_back, "hardware": hardware, "results": results}
        options.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
