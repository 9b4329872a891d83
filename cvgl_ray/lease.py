"""One writer to a folder at a time. A lease outlives its holder by 30 s at most, so a killed run can resume."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from cvgl_ray import storage
from cvgl_ray.errors import InputError

_NAME = ".lease"


def lease(folder: str) -> contextlib.AbstractContextManager[None]:
    return _s3_lease(folder) if storage.is_s3(folder) else _file_lock(folder)


def _refusal(folder: str) -> InputError:
    return InputError(f"Another process is writing to {folder}. Wait for it, stop it, or give another --out.")


@contextlib.contextmanager
def _file_lock(folder: str) -> Iterator[None]:
    lock = filelock.FileLock(Path(folder) / _NAME, blocking=False)
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise _refusal(folder) from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _s3_lease(folder: str, seconds: float = 30) -> Iterator[None]:
    """The holder rewrites one object six times a term. Whoever sees it unchanged for a whole term may take it.

    Every write is conditional on the version last seen, and no two clocks are compared.
    """
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    client = boto3.client("s3")
    bucket, _, key = storage.join(folder, _NAME).removeprefix(storage.S3).partition("/")

    def current() -> str | None:
        try:
            return client.head_object(Bucket=bucket, Key=key)["ETag"]
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                return None
            raise

    def write(seen: str | None) -> str:
        condition = {"IfMatch": seen} if seen else {"IfNoneMatch": "*"}
        return client.put_object(Bucket=bucket, Key=key, Body=uuid.uuid4().hex.encode(), **condition)["ETag"]

    try:
        seen, deadline = current(), time.monotonic() + seconds
        while seen and time.monotonic() < deadline:
            time.sleep(seconds / 30)
            now = current()
            if now not in (seen, None):
                raise _refusal(folder)
            seen = now
        held = write(seen)
    except (ClientError, BotoCoreError) as error:
        if isinstance(error, ClientError) and error.response["ResponseMetadata"]["HTTPStatusCode"] in (409, 412):
            raise _refusal(folder) from None
        raise InputError(f"Cannot write to {folder}: {error}") from None

    released = threading.Event()

    def renew() -> None:
        nonlocal held
        while not released.wait(seconds / 6):
            with contextlib.suppress(ClientError, BotoCoreError):
                held = write(held)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(ClientError, BotoCoreError):  # it expires by itself
            client.delete_object(Bucket=bucket, Key=key, IfMatch=held)
