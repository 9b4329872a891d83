"""The JSON records that describe, and commit, everything stored."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from cvgl_ray import storage
from cvgl_ray.errors import InputError

VERSION = 1


def write_record(path: str, kind: str, fields: dict[str, Any]) -> None:
    """Write this after the files it describes: its presence says that they are whole."""
    storage.write_json(path, {"format": f"cvgl_ray.{kind}", "version": VERSION, **fields})


def read_record(path: str, kind: str) -> dict[str, Any]:
    try:
        record = storage.read_json(path)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(record, dict) or record.get("format") != f"cvgl_ray.{kind}":
        raise InputError(f"{path} does not describe a cvgl_ray {kind}.")
    if record["version"] > VERSION:
        raise InputError(
            f"{path} has format version {record['version']}, and this release reads up to {VERSION}. Upgrade cvgl_ray."
        )
    return record


def digest(value: Any) -> str:
    """A short hash of bytes, or of anything that JSON can hold."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:24]
