"""Runs, data and outputs in buckets, through both of etils's back ends."""

import csv
import json
import shutil
import sys
import zipfile

import keras
import numpy as np
import pytest
import safetensors.numpy
from etils.epath import backend

import nlnet
from nlnet.config import flatten
from nlnet.data import open_source
from nlnet.errors import UserError
from nlnet.models.pretrained import read_weights
from nlnet.runs import Checkpoint, Run, storage
from nlnet.runs.checkpoints import MODEL
from nlnet.studies import Study
from nlnet.studies.report import write_report
from nlnet.studies.study import Trial, plan
from nlnet.studies.sweep import run_sweep
from tests import buckets
from tests.data.helpers import (
    assert_same,
    configure,
    encoded,
    flat,
    photo,
    prepare_tfds,
    take,
    write,
)
from tests.studies.made_up import write_run


@pytest.fixture(params=["tensorflow", "fsspec"])
def bucket(request, tmp_path, monkeypatch):
    """The address of tmp_path as a bucket."""
    buckets.mount(monkeypatch, request.param)
    return f"{buckets.PREFIX}{tmp_path}"


def test_appending_keeps_what_is_there(bucket, tmp_path):
    for line in ("één\n", "two\n"):
        with (storage.as_path(bucket) / "log").open("a") as file:
            file.write(line)
    assert (tmp_path / "log").read_bytes() == "één\ntwo\n".encode()
    assert (storage.as_path(bucket) / "log").read_text() == "één\ntwo\n"


def test_a_failed_write_leaves_the_old_file(bucket, tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyError), storage.replacing(storage.as_path(bucket) / "file") as file:
        file.write(b"new")
        raise KeyError
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_files_can_seek(bucket):
    path = storage.as_path(bucket) / "arrays.npz"
    with storage.replacing(path) as file:
        np.savez(file, first=np.arange(5000), second=np.arange(3))
    with path.open("rb") as file:
        assert np.load(file)["second"].tolist() == [0, 1, 2]
    path.write_bytes(b"PK")
    with path.open("rb") as file, pytest.raises(zipfile.BadZipFile):
        zipfile.ZipFile(file)


def test_listings_are_complete_and_current(bucket, tmp_path):
    top = storage.as_path(bucket)
    (top / "empty").mkdir(parents=True, exist_ok=True)
    assert list((top / "empty").iterdir()) == []
    shutil.rmtree(tmp_path / "empty", ignore_errors=True)
    (tmp_path / "st. bernard").mkdir()
    for name in ("a.jpg", "b"):  # The second comes from another process, after a listing.
        (tmp_path / "st. bernard" / name).touch()
        assert (top / "st. bernard" / name).exists()
        listing = [(str(folder), inner, sorted(files)) for folder, inner, files in top.walk()]
    assert listing == [(bucket, ["st. bernard"], []), (f"{bucket}/st. bernard", [], ["a.jpg", "b"])]
    assert list(top.iterdir()) == [top / "st. bernard"]


def test_failures_are_os_errors(bucket, monkeypatch):
    path = storage.as_path(bucket) / "file"
    with pytest.raises(FileNotFoundError):
        path.read_bytes()

    def deny(*arguments):
        raise RuntimeError("no access")

    for each in (backend.tf_backend, backend.fsspec_backend):
        monkeypatch.setattr(each, "exists", deny)
    for operation in (path.exists, path.is_dir, path.iterdir):
        with pytest.raises(OSError, match="file: no access"):
            operation()


def test_the_missing_package_is_named(tmp_path, monkeypatch):
    def missing(path):
        raise ImportError("Please install gcsfs")

    buckets.mount(monkeypatch, "fsspec")
    monkeypatch.setattr(backend.fsspec_backend, "fs", missing)
    with pytest.raises(UserError, match=r"pip install '\.\[gcs\]'"):
        storage.as_path(f"{buckets.PREFIX}{tmp_path}").exists()


def test_other_addresses_are_refused():
    with pytest.raises(UserError, match="gs://"):
        storage.as_path("ftp://example/run")


def write_classes(folder):
    for index in range(20):
        format = "JPEG" if index % 4 else "PNG"
        name = f"{['cat', 'st. bernard'][index % 2]}/{index}.{format.lower()}"
        write(folder / name, encoded(photo(seed=index), format))
    return folder


def write_masks(folder):
    for index in range(10):
        write(folder / f"images/{index}.png", photo(8, 8, index))
        write(folder / f"masks/{index}.png", np.full((8, 8), index % 2, np.uint8))
    return folder


def write_arrays(folder):
    images = np.stack([flat(grey) for grey in range(20)])
    np.savez(folder / "arrays.npz", images=images, labels=np.arange(20) % 2)
    return folder / "arrays.npz"


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (write_classes, {}),
        (write_arrays, {}),
        (write_masks, {"task": "segmentation", "num_classes": 2}),
    ],
)
def test_data_gives_the_same_batches_as_from_a_disk(bucket, tmp_path, make, settings):
    path = make(tmp_path)
    local, remote = (
        open_source(configure(path=f"{prefix}{path}", **settings))
        for prefix in ("", buckets.PREFIX)
    )
    assert remote.class_names == local.class_names
    assert_same(take(remote.splits["train"], 2), take(local.splits["train"], 2))


def test_so_does_tfds(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=2)}
    examples = [{"image": flat(grey), "label": grey % 2} for grey in range(8)]
    prepare_tfds(tmp_path, "greys", features, {"train": examples, "validation": examples[:2]})
    buckets.mount(monkeypatch, "tensorflow")
    local, remote = (
        open_source(configure(path=f"{prefix}{tmp_path}", tfds_name="greys"))
        for prefix in ("", buckets.PREFIX)
    )
    assert_same(take(remote.splits["train"], 1), take(local.splits["train"], 1))


def test_a_sweep_and_its_report(bucket, tmp_path, monkeypatch):
    def command(trial):
        local = tmp_path / trial.path.relative_to(bucket)
        write_run(local, [0.5] * trial.config.train.epochs, flatten(trial.config))
        return [sys.executable, "-S", "-c", "print('trained')"]

    monkeypatch.setattr(Trial, "command", property(command))
    study = Study("quickstart", {"narrow": {"model.width": 1}}, seeds=1)
    for _ in range(2):  # The second finds the run finished.
        run_sweep(plan(study, f"{bucket}/study", {}))
    command_line, *output = (tmp_path / "study/narrow/seed0/train.log").read_text().splitlines()
    assert command_line.startswith("$ ") and output == ["trained"]

    assert "narrow" in write_report([f"{bucket}/study"], f"{bucket}/report")
    assert "narrow" in (tmp_path / "report/report.html").read_text()


def test_a_run_from_start_to_export(tmp_path, monkeypatch):
    """It starts through one back end and goes on through the other."""
    bucket = f"{buckets.PREFIX}{tmp_path}"
    write_classes(tmp_path / "photos")
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
    settings = {
        "data.path": f"{bucket}/photos",
        "data.image_size": 8,
        "train.batch_size": 4,
        "train.log_steps": 1,
    }
    for through, steps in ("tensorflow", 2), ("fsspec", 4):
        buckets.mount(monkeypatch, through)
        last = nlnet.train("classify", f"{bucket}/run", settings | {"train.steps": steps}, model)
    run = Run.open(tmp_path / "run")
    assert [record["step"] for record in run.metrics.read()] == [1, 2, 3, 4]
    assert run.checkpoints.read().step == 4

    scores = nlnet.evaluate(f"{bucket}/run", out=f"{bucket}/scores")
    assert scores["top1"] == last["val_top1"]
    assert json.loads((tmp_path / "scores/scores.json").read_text()) == scores

    predictor = nlnet.load(f"{bucket}/run")
    predictor.predict_files(f"{bucket}/photos", f"{bucket}/predictions")
    rows = list(csv.DictReader((tmp_path / "predictions/predictions.csv").read_text().splitlines()))
    assert sorted(tmp_path / "photos" / row["file"] for row in rows) == sorted(
        tmp_path.glob("photos/*/*")
    )

    nlnet.export(f"{bucket}/run", f"{bucket}/exported", format="keras")
    exported = nlnet.models.load_network(f"{bucket}/exported/model.keras")
    np.testing.assert_array_equal(exported.get_weights()[0], predictor.model.get_weights()[0])


def test_starting_weights(bucket, tmp_path):
    weights = {"head/bias": np.arange(2, dtype=np.float32)}
    run = write_run(tmp_path / "run", [0.5])
    run.checkpoints.write(Checkpoint(1, {MODEL + name: value for name, value in weights.items()}))
    safetensors.numpy.save_file({"fc.bias": weights["head/bias"]}, tmp_path / "model.safetensors")
    for name in ("run", "model.safetensors"):
        np.testing.assert_equal(read_weights(f"{bucket}/{name}"), weights)
