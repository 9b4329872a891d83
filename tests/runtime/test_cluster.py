import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import cvgl_ray
from cvgl_ray import storage
from cvgl_ray.data.decode import read_image
from cvgl_ray.data.example import generate
from cvgl_ray.runs.folder import RunFolder
from cvgl_ray.runtime import cluster
from cvgl_ray.runtime.tracking import tracking_uri
from tests.runs.tiny import tiny_file
from tests.servers import free_port

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent


@pytest.fixture(scope="module")
def data():
    return Path(generate("drone", places=16).train.queries.paths[0]).parents[2]


def submit(head, *command):
    arguments = [BIN / "ray", "job", "submit", "--address", head, "--", "python", *map(str, command)]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def submitted(head, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("job") / "run"
    options = ["--recipe", tiny_file("drone"), "--data", data, "--workers", 2, "--out", out]
    return RunFolder(str(out)), submit(head, ROOT / "jobs" / "train_pplr.py", *options)


def test_training_job_runs_on_two_workers_and_says_what_it_wrote(submitted):
    run, log = submitted
    assert "with 2 CPU workers" in log
    assert f"Next: cvgl evaluate --model {run.path}" in log
    assert f"{run.scores()['self_train']['metrics']['recall@1']:.2f}" in log
    assert [row["epoch"] for row in run.history("self_train")] == [1, 2, 3]
    assert "margin_gate" in Path(run.file("report.html")).read_text()


def test_evaluation_job_gives_the_stored_score_again(head, submitted, data, tmp_path):
    run, _ = submitted
    submit(head, ROOT / "jobs" / "evaluate.py", "--model", run.path, "--data", data, "--out", tmp_path / "score.json")
    score = json.loads((tmp_path / "score.json").read_text())
    assert score["protocol"] == "plain"
    assert score["metrics"] == pytest.approx(run.scores()["self_train"]["metrics"])
    ranks = storage.read_table(str(tmp_path / "score.predictions.parquet"))["rank"].to_numpy()
    assert score["metrics"]["recall@1"] == pytest.approx(100 * np.mean(ranks == 1))


def test_mlflow_has_the_recipe_metrics_selections_and_model(submitted):
    import mlflow

    run, client = submitted[0], mlflow.MlflowClient(tracking_uri())
    tracked = client.get_run(storage.read_json(run.file("tracking.json"))["run_id"])
    assert tracked.info.status == "FINISHED"
    assert tracked.data.params["self_train.selector.name"] == "pplr"
    for metric in ("loss", "count/reciprocal", "count/fine"):
        logged = sorted(
            (m.step, m.value) for m in client.get_metric_history(tracked.info.run_id, f"self_train/{metric}")
        )
        assert logged == [(row["epoch"], row[metric]) for row in run.history("self_train")]
    assert tracked.data.metrics["test/recall_at_1"] == run.scores()["self_train"]["metrics"]["recall@1"]
    assert "self_train/precision/selected" in tracked.data.metrics
    artifacts = Path(tracked.info.artifact_uri.removeprefix("file://"))
    for name in ("recipe.yaml", "report.html", "model/model.safetensors"):
        assert (artifacts / name).read_bytes() == Path(run.file(name)).read_bytes()
    assert len(list(artifacts.glob("selections/self_train/*.parquet"))) == 3


def test_killed_command_resumes_to_the_weights_of_an_unbroken_one(head, data, tmp_path):
    def start(name):
        overrides = ["self_train.epochs=4", "self_train.batches.min_steps=60"]
        command = [BIN / "cvgl", "train", tiny_file("drone"), "--data", data, "--out", tmp_path / name, *overrides]
        return subprocess.Popen(command, env=os.environ | {"CVGL_STORAGE": str(tmp_path / f"{name}-storage")})

    process, run = start("broken"), RunFolder(str(tmp_path / "broken"))
    while not run.history("self_train"):
        assert process.poll() is None
        time.sleep(0.05)
    time.sleep(0.2)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert not run.finished("self_train")
    first_epoch = run.history("self_train")[0]
    assert start("broken").wait() == start("whole").wait() == 0
    assert run.history("self_train")[0] == first_epoch  # its times show that it was not run again
    resumed, whole = (tmp_path / name / "model" / "model.safetensors" for name in ("broken", "whole"))
    assert resumed.read_bytes() == whole.read_bytes()


def test_street_stages_run_with_everything_on_s3_and_mlflow_away(head, s3_bucket, monkeypatch, capsys):
    generate("street", f"{s3_bucket}/street", places=16)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    options = {"data": f"{s3_bucket}/street", "out": f"{s3_bucket}/run", "workers": 2}
    trained = cvgl_ray.train(tiny_file("street"), **options)
    assert list(trained.scores) == ["initial", "intra_view", "ground_fake", "self_train"]
    assert len(storage.list_files(f"{s3_bucket}/run/stages/cyclegan/images")) == 16
    assert "MLflow did not take everything" in capsys.readouterr().err

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert cvgl_ray.train(tiny_file("street"), **options) == trained
    assert "Training" not in capsys.readouterr().err
    assert "self_train/2" in storage.read_json(f"{s3_bucket}/run/tracking.json")["sent"]


def test_a_workers_diagnosis_reaches_the_caller(head, data, tmp_path):
    with pytest.raises(cvgl_ray.TrainingError, match=r"self_train\.selector\.threshold") as caught:
        cvgl_ray.train(tiny_file("drone"), data=data, out=tmp_path, overrides=["self_train.selector.threshold=1.9"])
    assert "Traceback" not in str(caught.value)


def test_more_workers_than_the_cluster_has_is_refused(head, data, tmp_path):
    with pytest.raises(cvgl_ray.InputError, match="the cluster has 2 CPUs"):
        cvgl_ray.train(tiny_file("drone"), data=data, out=tmp_path, workers=3, overrides=["seed=5"])


def test_ray_data_streams_the_pixels_in_order(head, data):
    cluster.connect()
    from cvgl_ray.runtime.decoding import decode_on_cluster

    paths = [str(path) for path in sorted(data.glob("*/*/*.jpg"))] * 3
    streamed = list(decode_on_cluster(paths, (20, 28), tasks=2))
    assert np.array_equal(streamed, [read_image(path, (20, 28)) for path in paths])


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_local_run_stays_on_loopback_and_writes_only_its_own_folders(tmp_path):
    """Every connect and datagram of every process is traced, in a bare environment with a very long TMPDIR."""
    home, temporary, trace = tmp_path / "home", tmp_path / ("long" * 30), tmp_path / "trace"
    home.mkdir(), temporary.mkdir()
    data = Path(generate("drone", places=140).train.queries.paths[0]).parents[2]  # enough to go through Ray Data
    environment = {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": temporary}
    tracer = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-s", "0", "-o", trace]
    command = [BIN / "cvgl", "train", tiny_file("drone"), "--data", data, "--workers", "2", "cold_start=null"]
    done = subprocess.run([*tracer, *command], env=environment, cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    calls = [line for line in trace.read_text().splitlines() if "sa_family=AF_INET" in line]
    assert any("connect(" in line for line in calls)
    loopback = re.compile(r'"(127\.[\d.]+|::1|::ffff:127\.[\d.]+)"')
    assert [line for line in calls if not loopback.search(line)] == []
    assert {path.name for path in home.iterdir()} <= {"cvgl-runs", ".cache", ".config"}
    assert {path.name for path in home.glob(".*/*")} == {"cvgl_ray", "matplotlib"}
    assert (home / "cvgl-runs" / "mlflow.db").exists() and list(home.glob("cvgl-runs/mlartifacts/**/model.json"))
    assert len(done.stderr.splitlines()) < 12, done.stderr
