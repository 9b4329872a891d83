import shutil

from cvgl_ray.data.check import Counts, check
from cvgl_ray.data.source import Source
from tests.miniatures import make_miniature


def test_a_subset_is_usable_and_shown_beside_the_published_counts(tmp_path):
    findings = check(Source(make_miniature("cvact", tmp_path)))
    assert findings.usable and findings.subset and findings.layout == "CVACT"
    assert findings.splits == (Counts("train", 12, 12, 12, (35_532, 35_532)), Counts("val", 6, 6, 6, (8_884, 8_884)))
    lines = findings.lines()
    assert ["val", "6", "6", "6", "8,884", "and", "8,884"] in [line.split() for line in lines]
    assert f"  {findings.missing[0]}" in lines and lines[-1].startswith("Usable as a subset")


def test_one_broken_image_is_borne_in_training_but_not_in_a_test(tmp_path):
    source = Source(make_miniature("folders", tmp_path))
    (tmp_path / "train/references/tile 99.png").write_bytes(b"")
    findings = check(source)
    assert findings.usable and findings.broken == (f"{tmp_path}/train/references/tile 99.png: the file is empty",)
    (tmp_path / "test/references/tile 87.png").write_bytes(b"")
    findings = check(source)
    assert not findings.usable and len(findings.broken) == 2
    assert [problem.split(":")[0] for problem in findings.problems] == ["test"]


def test_every_faulty_row_and_file_is_listed_at_once(tmp_path):
    make_miniature("folders", tmp_path)
    (tmp_path / "train/pairs.csv").write_text(
        "query,reference\n" + "".join(f"q{i}.jpg,tile 99.png\n" for i in range(9))
    )
    (tmp_path / "train/positions.csv").write_text("file,lat,lon\ntile 99.png,north,8\n")
    photos = list((tmp_path / "train/queries/flight0").iterdir())
    for photo in photos:
        photo.write_bytes(photo.read_bytes()[:-200])
    findings = check(Source(tmp_path))
    text = "\n".join(findings.lines())
    assert not findings.usable and len(findings.problems) == 9 + 1 + 1
    assert all(str(part) in text for part in [*photos, *(f"'q{i}.jpg'" for i in range(9)), "'north'", "12 of 36"])


def test_copies_and_test_photos_seen_in_training_are_noted(tmp_path):
    make_miniature("folders", tmp_path)
    shutil.copy(tmp_path / "train/references/tile 99.png", tmp_path / "train/references/copy.png")
    shutil.copy(tmp_path / "test/queries/flight0/DJI_0012.JPG", tmp_path / "train/queries")
    notes = check(Source(tmp_path)).notes
    assert "Identical files: copy.png, tile 99.png" in notes
    assert "test: 1 query also among the training photos: flight0/DJI_0012.JPG" in notes


def test_an_unknown_layout_is_a_finding(tmp_path):
    findings = check(Source(tmp_path))
    assert not findings.usable and findings.layout is None
    assert "not a layout that is known" in "\n".join(findings.lines())
