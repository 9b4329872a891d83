import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.vectors import Landscape, index_vectors
from cvgl_ray import Index, InputError
from cvgl_ray.index.approximate import approximate
from tests.search.descriptors import make, true_scores, unit


@pytest.fixture(scope="module")
def landscape():
    return Landscape(6000, 48)


@pytest.fixture(scope="module")
def large(landscape, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    index_vectors(str(folder), model, 6000, landscape.references, exact_up_to=5999)
    return folder


def recall(index, queries):
    found, truth = (index.search(queries, 10, exact=exact)[1] for exact in (False, True))
    return np.mean([len(set(a) & set(b)) for a, b in zip(found, truth, strict=True)]) / 10


def test_small_index_is_searched_exactly_and_without_faiss(model, tmp_path):
    queries, references = make("duplicates", 20, 700, 24)
    assert index_vectors(str(tmp_path), model, 700, references.__getitem__, exact_up_to=700).approximation is None
    scores, ids = Index(tmp_path).search(queries, 7)
    assert np.array_equal(ids, np.argsort(-true_scores(queries, references), axis=1, kind="stable")[:, :7])
    np.testing.assert_allclose(scores, np.take_along_axis(queries @ references.T, ids, 1), atol=1e-6)
    program = (
        f"import sys, cvgl_ray; index = cvgl_ray.Index({str(tmp_path)!r}); assert 'torch' not in sys.modules;"
        "index.search([[1.0] * 24], 1); assert not {'faiss', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_faiss_keeps_the_recall_that_it_records_and_gives_exact_scores(large, landscape):
    index, queries = Index(large), landscape.queries(300)
    stored = index.manifest.approximation
    assert stored.recall_at_10 >= 0.99 and stored.probes <= 64 and stored.factory == "IVF128,SQ8"
    assert recall(index, queries) >= 0.99
    scores, ids = index.search(queries, 10)
    np.testing.assert_allclose(scores, np.take_along_axis(queries @ index.vectors().T, ids, 1), atol=1e-6)
    assert (np.diff(scores, axis=1) <= 0).all()


def test_shortlist_longer_than_the_probed_lists_is_still_full(large, landscape):
    ids = Index(large).search(landscape.queries(2), 7000)[1]
    assert np.array_equal(np.sort(ids), np.tile(np.arange(6000), (2, 1)))


def test_opening_reads_no_shard_and_a_search_only_those_it_needs(large, landscape, monkeypatch):
    from cvgl_ray import storage

    opened, open_file = [], storage.open_file
    monkeypatch.setattr(storage, "open_file", lambda path: opened.append(path) or open_file(path))
    index = Index(large)
    assert opened == []
    index.references(index.search(landscape.queries(1), 1)[1])
    assert sum(path.endswith(".parquet") for path in opened) == 1
    assert len(opened) < len(index.shards)


def test_faiss_layer_is_extended_mended_and_kept_for_earlier_readers(landscape, model, tmp_path):
    vectors = np.random.default_rng(0).permutation(landscape.references(np.arange(6000)))

    def grow(count):
        return index_vectors(str(tmp_path), model, count, vectors.__getitem__, exact_up_to=100)

    grow(2000)
    reader = Index(tmp_path)
    built = grow(3000)
    assert (built.embedded, built.approximation.trained_on) == (1000, 2000)
    assert Index(tmp_path).search(vectors[[2999]], 1)[1].item() == 2999
    assert reader.search(vectors[[2999]], 5)[1].max() < 2000

    os.truncate(tmp_path / built.approximation.file.path, 1000)
    with pytest.raises(InputError, match="damaged"):
        Index(tmp_path)
    assert grow(3000).embedded == 0
    assert grow(6000).approximation.trained_on == 3000
    assert recall(Index(tmp_path), landscape.queries(300)) >= 0.99


def test_lists_are_placed_anew_when_added_references_do_not_fit_them(landscape, model, tmp_path):
    for count in (2000, 3000):  # the last thousand are two new districts
        built = index_vectors(str(tmp_path), model, count, landscape.references, exact_up_to=100)
    assert built.approximation.trained_on == 3000 and built.approximation.recall_at_10 >= 0.99


def test_vectors_without_clusters_stay_exact(model, tmp_path):
    references = unit(np.random.default_rng(0).standard_normal((2000, 256)))
    assert index_vectors(str(tmp_path), model, 2000, references.__getitem__, exact_up_to=0).approximation is None


def test_faiss_index_on_s3_answers_as_the_local_one(landscape, model, s3_bucket, tmp_path):
    answers = []
    for folder in (str(tmp_path), f"{s3_bucket}/faiss"):
        assert index_vectors(folder, model, 3000, landscape.references, exact_up_to=0).approximation
        answers.append(Index(folder).search(landscape.queries(2), 3))
    assert np.array_equal(*answers)


def test_faiss_files_of_two_models_have_different_names(landscape, model, tmp_path):
    index = Index(index_vectors(str(tmp_path), model, 3000, landscape.references, exact_up_to=0).path)
    other = approximate(index.folder, replace(index.manifest, model="another"), None)
    assert other.file.size == index.manifest.approximation.file.size
    assert other.file.path != index.manifest.approximation.file.path


def test_queries_of_another_width_are_refused(large):
    with pytest.raises(InputError, match="same model"):
        Index(large).search(np.ones((1, 5)), 1)
