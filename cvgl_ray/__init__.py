"""Cross-view geo-localization on Ray. Each name is imported when first used, so that the package loads at once."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cvgl_ray.api import evaluate, train, write_report
    from cvgl_ray.errors import InputError, TrainingError
    from cvgl_ray.evaluation.metrics import retrieval_metrics
    from cvgl_ray.search.exact import neighbors

__all__ = ["InputError", "TrainingError", "evaluate", "neighbors", "retrieval_metrics", "train", "write_report"]

_MODULES = {
    "InputError": "errors",
    "TrainingError": "errors",
    "evaluate": "api",
    "neighbors": "search.exact",
    "retrieval_metrics": "evaluation.metrics",
    "train": "api",
    "write_report": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'cvgl_ray' has no attribute '{name}'")
    return getattr(importlib.import_module(f"cvgl_ray.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
