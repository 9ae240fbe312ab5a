"""The commands as a user runs them, on one small classification run."""

import json
import shutil
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nlnet.cli import main
from nlnet.runs import Checkpoint, Run
from nlnet.training.following import new_checkpoints
from tests.training import tiny

COLOURS = {"blue": (30, 30, 220), "red": (220, 30, 30)}


def write_photos(folder, count):
    rng = np.random.default_rng(count)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.add(colour, rng.integers(-30, 30, (20 + index, 24, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.jpg")


def train_arguments(workdir, data, *more):
    settings = ["model.width=4", "model.nlconv_stages=1", "data.image_size=16", "train.epochs=8"]
    settings += ["train.batch_size=8", "train.learning_rate=0.02", f"data.path={data}", *more]
    return [
        "train",
        "--config=classify",
        f"--workdir={workdir}",
        *(f"--config.{s}" for s in settings),
    ]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for split, count in {"train": 20, "val": 7, "test": 2}.items():
        write_photos(folder / split, count)
    return folder


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, photos):
    workdir = tmp_path_factory.mktemp("run")
    assert main(train_arguments(workdir, photos, "runtime.profile_steps=2")) == 0
    return workdir


def scores(capsys, workdir, *options):
    assert main(["eval", f"--workdir={workdir}", *options]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_training_learns_and_fills_the_run_directory(workdir):
    history = tiny.history(workdir)
    assert [record["step"] for record in history] == list(range(5, 41, 5))
    assert history[-1]["val_top1"] == 1
    assert json.loads((workdir / "config.json").read_text())["class_names"] == ["blue", "red"]
    assert Image.open(workdir / "curves.png").width > 500
    assert list(workdir.glob("plugins/profile/*/*.xplane.pb"))
    losses = EventAccumulator(str(workdir)).Reload().Scalars("loss")
    assert [event.value for event in losses] == pytest.approx([r["loss"] for r in history])


def test_eval_scores_each_example_once_and_the_saved_model_agrees(
    workdir, photos, tmp_path, capsys
):
    scored = scores(capsys, workdir, "--batch_size=3")
    assert (scored["step"], scored["examples"]) == (40, 14)
    assert scored["loss"] == pytest.approx(tiny.history(workdir)[-1]["val_loss"], rel=1e-4)
    assert scored["accuracy"] == {"blue": 1, "red": 1}
    assert (workdir / "eval/confusion_val_40.png").exists()

    assert main(["export", f"--workdir={workdir}", f"--out={tmp_path / 'model'}"]) == 0
    served = tf.saved_model.load(str(tmp_path / "model"))
    files = tf.constant([path.read_bytes() for path in sorted(photos.glob("val/*/*"))])
    probabilities = served.signatures["serving_bytes"](images=files)["probabilities"].numpy()
    loss = -np.log(probabilities[range(14), [0] * 7 + [1] * 7]).mean()
    assert loss == pytest.approx(scored["loss"], rel=1e-3)


def test_eval_takes_other_splits_data_and_checkpoints(workdir, photos, tmp_path, capsys):
    best = scores(capsys, workdir, "--split=test", "--checkpoint=best")
    first_perfect = next(r["step"] for r in tiny.history(workdir) if r["val_top1"] == 1)
    assert (best["step"], best["examples"]) == (first_perfect, 4)

    shutil.copytree(photos / "val/red", tmp_path / "red")
    assert scores(capsys, workdir, f"--data={tmp_path}", "--follow")["accuracy"] == {
        "blue": None,
        "red": 1,
    }


def test_eval_finds_moved_data_and_writes_where_it_is_told(workdir, photos, tmp_path, capsys):
    moved = shutil.copytree(photos, tmp_path / "moved")
    (moved / "val/red/0.jpg").unlink()
    scored = scores(capsys, workdir, f"--config.data.path={moved}", f"--out={tmp_path / 'out'}")
    assert scored["examples"] == 13
    assert json.loads((tmp_path / "out/scores.json").read_text()) == scored


def test_predict_passes_its_options_on(workdir, photos, tmp_path):
    folder = shutil.copytree(photos / "test/red", tmp_path / "in")
    (folder / "cut.jpg").write_bytes((folder / "0.jpg").read_bytes()[:100])
    command = ["predict", f"--workdir={workdir}", f"--input={folder}", f"--out={tmp_path / 'out'}"]
    assert main(command) == 1
    assert (
        main([*command, "--skip_bad", "--top_k=2", "--tta", "--config.runtime.compile=False"]) == 0
    )
    _, *rows = (tmp_path / "out/predictions.csv").read_text().splitlines()
    assert len(rows) == 2 and all(row.index("red") < row.index("blue") for row in rows)


def test_following_yields_new_checkpoints_until_the_last(workdir, tmp_path):
    finished = Run.open(workdir)
    run = Run.create(tmp_path, finished.config, finished.metadata)
    run.checkpoints.write(Checkpoint(5, {}))
    checkpoints = new_checkpoints(run, patience_seconds=100)
    assert next(checkpoints).step == 5
    threading.Timer(0.1, run.checkpoints.write, [Checkpoint(40, {})]).start()
    assert [checkpoint.step for checkpoint in checkpoints] == [40]


def test_each_checkpoint_in_a_row_is_scored_with_its_own_weights(workdir, monkeypatch, capsys):
    run = Run.open(workdir)
    checkpoints = [run.checkpoints.read(which) for which in ("best", "latest")]
    monkeypatch.setattr("nlnet.training.following.new_checkpoints", lambda *_: checkpoints)
    assert main(["eval", f"--workdir={workdir}", "--follow"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    losses = {scored["step"]: scored["loss"] for scored in map(json.loads, lines)}
    recorded = {record["step"]: record["val_loss"] for record in tiny.history(workdir)}
    assert len(losses) == 2
    assert losses == pytest.approx({step: recorded[step] for step in losses}, rel=1e-4)


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_a_lone_picture_is_not_convolved_alone(monkeypatch, workdir, photos, tmp_path, command):
    folder, batches, convolve = tmp_path / "one", [], keras.layers.Conv2D.convolution_op

    def recorded(layer, x, kernel):
        if not tf.executing_eagerly():
            with tf.control_dependencies([tf.numpy_function(batches.append, [tf.shape(x)[0]], [])]):
                x = tf.identity(x)
        return convolve(layer, x, kernel)

    monkeypatch.setattr(keras.layers.Conv2D, "convolution_op", recorded)
    (folder / "red").mkdir(parents=True)
    shutil.copy(photos / "val/red/0.jpg", folder / "red")
    options = {
        "eval": [f"--data={folder}"],
        "predict": [f"--input={folder}", f"--out={tmp_path / 'out'}"],
    }
    assert main([command, f"--workdir={workdir}", *options[command]]) == 0
    assert set(batches) == {2}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.mixup=0.2", "train.mixup: was 0.0, now 0.2"),
        ("train.epochs=1", "already at step 40"),
        ("data.path=/no/such/folder", "/no/such/folder"),
        ("model.widht=8", "Did you mean --config.model.width"),
    ],
)
def test_a_mistake_is_explained_and_overwrites_nothing(workdir, photos, capsys, setting, message):
    def contents():
        return {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}

    before = contents()
    assert main(train_arguments(workdir, photos, setting)) == 1
    assert message in capsys.readouterr().err
    assert contents() == before


def test_without_validation_examples_training_runs_and_says_so(tmp_path, capsys):
    arrays = {
        "train_images": np.zeros((8, 32, 32, 1), np.uint8),
        "train_masks": np.eye(32, dtype=int)[None].repeat(8, 0),
    }
    np.savez(tmp_path / "data.npz", **arrays)
    settings = {"data.source": "auto", "data.path": tmp_path / "data.npz", "data.val_fraction": 0}
    settings |= {"data.num_classes": 2, "train.steps": 2}
    assert main(tiny.arguments(tmp_path / "run", settings)) == 0
    assert "cannot evaluate" in capsys.readouterr().err
    assert main(["eval", f"--workdir={tmp_path / 'run'}"]) == 1
    assert "no val examples" in capsys.readouterr().err


def test_summary_gives_the_papers_count(capsys):
    assert main(["summary", "--config=imagenet:resnet18_both"]) == 0
    assert "12,896,424 without batch normalisation" in capsys.readouterr().out
