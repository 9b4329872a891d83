import threading
import time
import uuid

import pyarrow as pa
import pytest

from cvgl_ray import formats, lease, storage
from cvgl_ray.errors import InputError


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"{request.getfixturevalue('s3_bucket')}/{uuid.uuid4().hex}"


def test_files_come_back_as_written(folder):
    table = pa.table({"name": ["é 写真"], "value": [1.5]})
    storage.write_table(f"{folder}/a b/t.parquet", table)
    storage.write_bytes(f"{folder}/x.gz", b"not compressed")
    assert storage.read_table(f"{folder}/a b/t.parquet") == table
    assert storage.read_bytes(f"{folder}/x.gz") == b"not compressed"
    assert [file.name for file in storage.list_files(folder)] == ["a b/t.parquet", "x.gz"]
    storage.remove(f"{folder}/a b")
    storage.remove(f"{folder}/absent")
    assert [file.name for file in storage.list_files(folder)] == ["x.gz"]


def test_failed_write_keeps_the_old_file(tmp_path):
    storage.write_bytes(str(tmp_path / "f"), b"old")
    with pytest.raises(TypeError):
        storage.write_bytes(str(tmp_path / "f"), "not bytes")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("f", b"old")]


def test_newer_format_is_refused(tmp_path):
    path = str(tmp_path / "model.json")
    formats.write_record(path, "model", {"version": formats.VERSION + 1})
    with pytest.raises(InputError, match="Upgrade cvgl_ray"):
        formats.read_record(path, "model")


def test_second_local_writer_is_refused_until_the_first_ends(tmp_path):
    with lease.lease(str(tmp_path)), pytest.raises(InputError, match="Another process"), lease.lease(str(tmp_path)):
        pass
    with lease.lease(str(tmp_path)):
        pass


def test_second_s3_writer_is_refused_while_the_first_lives(s3_bucket):
    folder = f"{s3_bucket}/leased"
    with lease._s3_lease(folder, 3), pytest.raises(InputError, match="Another process"), lease._s3_lease(folder, 3):
        pass
    assert not storage.exists(f"{folder}/.lease")


def test_dead_writers_s3_lease_goes_to_one_successor(s3_bucket):
    folder = f"{s3_bucket}/abandoned"
    storage.write_bytes(f"{folder}/.lease", b"never renewed")
    outcomes = []

    def succeed(delay):
        time.sleep(delay)
        try:
            with lease._s3_lease(folder, 1):
                outcomes.append("held")
                time.sleep(1)
        except InputError:
            outcomes.append("refused")

    threads = [threading.Thread(target=succeed, args=(delay,)) for delay in (0, 0.5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(outcomes) == ["held", "refused"]


def test_writer_whose_s3_lease_was_taken_is_stopped(s3_bucket):
    with pytest.raises(InputError, match="took over"), lease._s3_lease(f"{s3_bucket}/taken", 1):
        storage.write_bytes(f"{s3_bucket}/taken/.lease", b"a successor")
        for _ in range(200):
            time.sleep(0.05)
