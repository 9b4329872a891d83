"""Recall from descriptors, at the size of CVACT's test split."""

from __future__ import annotations

from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch

from benchmarks.neighbors import descriptors
from benchmarks.speed.bench import Bench, Figure, isolated, peak_bytes, timed
from cvgl_ray.evaluation import ranks
from cvgl_ray.evaluation.metrics import retrieval_metrics

CHUNK = 1000


def scoring(bench: Bench) -> Iterator[Figure]:
    """At the length of Sample4Geo's descriptor."""
    return _compare(bench, 1024, 16)


def scoring_wide(bench: Bench) -> Iterator[Figure]:
    """At the length of UCVGL's and PPLR's."""
    return _compare(bench, 8192, 48)


def released_recall(queries: torch.Tensor, references: torch.Tensor) -> dict[str, float]:
    """UCVGL's and Sample4Geo's way: chunked products, the whole matrix on the host, and a loop over the queries."""
    scores = torch.cat([(part @ references.T).cpu() for part in queries.split(CHUNK)])
    ahead = np.array([int((row > row[query]).sum()) for query, row in enumerate(scores)])
    cutoffs = {"recall@1": 1, "recall@5": 5, "recall@10": 10, "recall@1%": max(1, len(references) // 100)}
    return {name: 100 * float((ahead < cutoff).mean()) for name, cutoff in cutoffs.items()}


def _compare(bench: Bench, width: int, parts: int) -> Iterator[Figure]:
    count = 300 if bench.tiny else 92_802
    yield from isolated(_measure, bench.device, count, width, round(count * bench.share(parts)))


def _measure(device: torch.device, count: int, width: int, timed_rows: int) -> list[Figure]:
    queries, references = (side.to(device) for side in descriptors("matched", count, count, width))

    def ours(rows: int) -> dict[str, float]:
        return retrieval_metrics(queries[:rows], references, range(rows))

    def recalls(metrics: dict[str, float]) -> str:
        return f"R@1 {metrics['recall@1']:.2f}, R@1% {metrics['recall@1%']:.2f}"

    of_timed_rows = ours(timed_rows)  # which also warms up
    seconds, metrics = timed(lambda: ours(count))
    work, flops = f"Scoring {count:,} x {count:,} x {width:,}", 2 * count**2 * width
    memory = f"peak {peak_bytes(device) / 1e9:.2f} GB, of which {2 * queries.nbytes / 1e9:.2f} are the descriptors"
    figures = [Figure(work, "ours", seconds, flops, f"{recalls(metrics)}; {memory}")]
    if width <= 1024:  # the wider row would take minutes more
        with mock.patch.object(ranks, "screening_dtype", return_value=torch.float32):
            seconds, metrics = timed(lambda: ours(count))
        figures.append(Figure(work, "ours in float32", seconds, flops, recalls(metrics)))

    released_recall(queries[:8], references)
    seconds, metrics = timed(lambda: released_recall(queries[:timed_rows], references))
    remark = f"timed on {timed_rows:,} queries: {recalls(metrics)}, where ours gives {recalls(of_timed_rows)}"
    return [*figures, Figure(work, "UCVGL's and Sample4Geo's", seconds * count / timed_rows, flops, remark)]
