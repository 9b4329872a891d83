"""Frames of a video file, sampled by time."""

from __future__ import annotations

import contextlib
import math
import posixpath
import tempfile
from collections.abc import Iterator

import cv2
import numpy as np

from cvgl_ray import storage
from cvgl_ray.errors import InputError

_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts", ".ts", ".mpg")


def is_video(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def read_frames(path: str, every_s: float) -> Iterator[tuple[float, float, np.ndarray]]:
    """The first frame at or after each multiple of `every_s`: its time, the share of the video read, and RGB pixels."""
    with _opened(path) as video:
        frames, rate = video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)
        time_s, due_s, number = 0.0, 0.0, 0
        while video.grab():
            number, time_s = number + 1, round(video.get(cv2.CAP_PROP_POS_MSEC) / 1000, 3)
            if time_s >= due_s and (pixels := video.retrieve()[1]) is not None:
                yield time_s, number / max(frames, number), cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
                due_s = round((math.floor(time_s / every_s + 1e-6) + 1) * every_s, 3)
    if not number:
        raise InputError(f"Cannot read {path}: it is not a video, or is damaged, or its codec is not supported.")
    if rate > 0 and time_s < 0.9 * frames / rate - 1:  # some formats give their length only roughly
        raise InputError(f"Cannot read {path} past {time_s:g} of its {frames / rate:.0f} seconds: it is cut short.")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[cv2.VideoCapture]:
    with tempfile.TemporaryDirectory() as scratch:
        if storage.is_s3(path):  # the decoder needs a file
            storage.download(path, path := storage.join(scratch, posixpath.basename(path)))
        video = cv2.VideoCapture(path, cv2.CAP_FFMPEG)
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # which OpenCV 4.11 leaves off
        try:
            yield video
        finally:
            video.release()
