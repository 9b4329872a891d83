"""The user's own data: a folder of photos, folders of overhead images, and the tables beside them."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from cvgl_ray import storage
from cvgl_ray.data.dataset import Collection, Dataset, Split
from cvgl_ray.data.tables import TableError, read_pairs, read_positions
from cvgl_ray.data.wording import count, some
from cvgl_ray.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp")

# Pictures that are not read. Unlike notes and sidecar files, they are worth a remark.
_OTHER_PICTURES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".gif", ".dng", ".cr2", ".cr3", ".nef", ".arw")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_names(folder: str) -> list[str]:
    """The visible files below `folder`, from one listing."""
    try:
        names = storage.list_visible(folder)
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error}") from None
    if odd := [name for name in names if not name.isascii() and re.search("[\udc80-\udcff]", name) and is_image(name)]:
        raise InputError(f"The name {odd[0]!r} in {folder} is not UTF-8. Rename the file.")
    return names


def read_folders(
    queries: str | None, references: Sequence[str], pairs: str | None, positions: str | None, faults: list[str] | None
) -> Dataset:
    """One split to train on, which is also scored if there are `pairs`. All paths are absolute.

    Faults in the tables are added to `faults`, or raised if that is None.
    """
    split, notes = _read_split("all", queries, references, pairs, positions, faults)
    folders = [queries, *references] if queries else references
    return Dataset(_name(folders), split, (split,) if pairs else (), notes=notes)


def is_root(folders_in: Callable[[str], list[str]]) -> bool:
    """Whether a folder holds `references/`, itself or in `train/` or `test/`. `folders_in("")` lists its top."""
    parts = ["", *(name for name in folders_in("") if name.casefold() in ("train", "test"))]
    return any(name.casefold() == "references" for part in parts for name in folders_in(part))


def read_root(root: str, faults: list[str] | None) -> Dataset:
    """A folder with `queries/`, `references/` and the tables, or with `train/` and `test/` that have those."""
    inside = {name.casefold(): storage.join(root, name) for name in storage.list_folders(root)}
    if "references" in inside:
        split, notes = _read_split("all", *_contents(root), faults)
        return Dataset(_name([root]), split, () if split.pairs is None else (split,), notes=notes)

    splits, remarks = {}, []
    for part in filter(inside.__contains__, ("train", "test")):
        splits[part], notes = _read_split(part, *_contents(inside[part]), faults)
        remarks += [f"{part}: {note}" for note in notes]
    test = splits.get("test")
    if test and test.pairs is None:
        remarks.append("test: without a pairs.csv nothing can be scored.")
    tests = (test,) if test and test.pairs is not None else ()
    return Dataset(_name([root]), splits.get("train"), tests, notes=tuple(remarks))


def _contents(folder: str) -> tuple[str | None, list[str], str | None, str | None]:
    names = storage.list_folders(folder) + [file.name for file in storage.list_files(folder, recursive=False)]
    paths = {name.casefold(): storage.join(folder, name) for name in names}
    if "references" not in paths:
        raise InputError(f"{folder} has no folder `references`. Put its overhead images there.")
    return paths.get("queries"), [paths["references"]], paths.get("pairs.csv"), paths.get("positions.csv")


@contextlib.contextmanager
def _noting(faults: list[str] | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if faults is None:
            raise
        faults += error.faults if isinstance(error, TableError) else [str(error)]


def _read_split(
    name: str,
    query_folder: str | None,
    reference_folders: Sequence[str],
    pairs: str | None,
    positions: str | None,
    faults: list[str] | None,
) -> tuple[Split, tuple[str, ...]]:
    if pairs and not (query_folder and reference_folders):
        absent = "references" if query_folder else "queries"
        raise InputError(f"{pairs} pairs queries with references, but there is no folder of {absent} (--{absent}).")
    for folder in reference_folders:
        if query_folder and (folder.startswith(f"{query_folder}/") or query_folder.startswith(f"{folder}/")):
            raise InputError(
                f"One of {query_folder} and {folder} lies inside the other, so some images would be both query "
                "and reference. Put the two views in separate folders."
            )
    queries, notes = _collect([query_folder] if query_folder else [], "--queries")
    references, more = _collect(reference_folders, "--references")
    notes += more
    if positions:
        with _noting(faults):
            of_queries, of_references = read_positions(positions, queries, references)
            queries, references = replace(queries, positions=of_queries), replace(references, positions=of_references)
        for view in (queries, references):
            if view.positions is not None and len(ids := np.flatnonzero(np.isnan(view.positions[:, 0]))):
                notes.append(f"No position for {count(len(ids), 'image')}: {some(view.take(ids).names)}")
    truth = None
    if pairs:
        with _noting(faults):
            truth = read_pairs(pairs, queries, references)
    if truth is not None and len(ids := np.setdiff1d(np.arange(len(queries)), truth[:, 0])):
        notes.append(f"No pair for {count(len(ids), 'query', 'queries')}: {some(queries.take(ids).names)}")
    return Split(name, queries, references, truth), tuple(notes)


def _collect(folders: Sequence[str], option: str) -> tuple[Collection, list[str]]:
    """The images of all `folders`. Where two folders use one name, every name starts with its folder."""
    images: dict[str, str] = {}
    notes = []
    for folder in folders:
        files = list_names(folder)
        names = [name for name in files if is_image(name)]
        if not names:
            raise _no_images(folder, option, files)
        if others := [name for name in files if name.lower().endswith(_OTHER_PICTURES)]:
            notes.append(f"Passed over {count(len(others), 'picture')} in a format that is not read: {some(others)}")
        images = {storage.join(folder, name): name for name in names} | images
    paths = sorted(images, key=lambda path: (images[path], path))
    names = [images[path] for path in paths]
    if len(set(names)) < len(names):
        paths.sort()
        above = _common_folder([posixpath.dirname(folder) for folder in folders])
        names = [path.removeprefix(f"{above}/") for path in paths]
    return Collection(paths, names), notes


def _no_images(folder: str, option: str, files: list[str]) -> InputError:
    if not storage.exists(folder):
        return InputError(f"There is no folder {folder} ({option}).")
    if not storage.is_folder(folder):
        advice = " Maps are not read yet: cut the map into tiles." if option == "--references" else ""
        return InputError(f"{option} takes a folder of images, and {folder} is a single file.{advice}")
    held = f"only {some(files, 3)}" if files else "nothing"
    return InputError(f"{folder} has no JPEG, PNG, TIFF, WebP or BMP images; it holds {held}.")


def _common_folder(folders: Sequence[str]) -> str:
    parts = zip(*(folder.split("/") for folder in folders), strict=False)
    shared = []
    for column in parts:
        if len(set(column)) > 1:
            break
        shared.append(column[0])
    return "/".join(shared)


def _name(folders: Sequence[str]) -> str:
    """`/data/site/queries` and `/data/site/references` give `site`; `/a/photos` and `/b/tiles` give `photos-tiles`."""
    words = []
    for folder in folders[:2]:
        parent, last = posixpath.split(folder)
        words.append(posixpath.basename(parent) if last.casefold() in ("queries", "references") else last)
    return re.sub(r"[\W_]+", "-", "-".join(dict.fromkeys(words)).lower())[:48].strip("-") or "images"
