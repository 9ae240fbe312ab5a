"""A run keeps its split, and its work, whatever happens to the files."""

import shutil

import numpy as np
import pytest
from PIL import Image

import nlnet
from nlnet.errors import UserError
from nlnet.runs import Run
from tests.training import small, tiny


def train(workdir, photos, **more):
    return nlnet.train("classify", workdir, small.settings(photos, **more), small.network())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    train(project / "run", small.write_photos(project / "photos"), steps=4)
    return project, nlnet.evaluate(project / "run")


@pytest.fixture
def moved(trained, tmp_path):
    """The run and its data, moved together."""
    original, _ = trained
    shutil.copytree(original, tmp_path / "moved")
    original.rename(tmp_path / "away")
    yield tmp_path / "moved"
    (tmp_path / "away").rename(original)


def test_moved_renamed_and_added_files_are_scored_as_before(trained, moved, caplog):
    for number, file in enumerate(sorted(moved.glob("photos/*/*"))):
        file.rename(file.with_name(f"{number}.jpeg"))
    small.write_photos(moved / "photos", 5, seed=7)
    scores, (_, before) = nlnet.evaluate(moved / "run"), trained
    assert scores["examples"] == before["examples"]
    assert scores["loss"] == pytest.approx(before["loss"], rel=1e-5)
    assert "renamed" in caplog.text


def test_data_that_moved_elsewhere_needs_only_its_new_path(trained, moved):
    photos = (moved / "photos").rename(moved / "elsewhere")
    with pytest.raises(UserError, match=r"--config\.data\.path"):
        nlnet.evaluate(moved / "run")
    assert nlnet.evaluate(moved / "run", overrides={"data.path": photos}) == trained[1]
    assert train(moved / "run", photos, steps=5)["step"] == 5
    assert Run.open(moved / "run").config.data.path == str(photos)


def test_other_data_does_not_resume_a_run(moved):
    other = small.write_photos(moved / "other", seed=9)
    with pytest.raises(UserError, match="other"):
        train(moved / "run", other)


def test_a_damaged_file_costs_no_step_and_the_run_goes_on_once_it_is_removed(tmp_path, caplog):
    small.write_photos(tmp_path / "photos/val", 2, seed=1)
    small.write_photos(tmp_path / "photos/train", 60)
    config = nlnet.config.load("classify", small.settings(tmp_path / "photos"))
    damaged = tmp_path / "photos/train/red/0_3.png"
    content = damaged.read_bytes()
    damaged.write_bytes(content[:60] + bytes(100) + content[160:])
    with pytest.raises(UserError, match=r"0_3\.png"):
        train(tmp_path / "run", config.data.path, steps=30, log_steps=50)
    saved = Run.open(tmp_path / "run").checkpoints.read()
    assert 0 < saved.step == saved.state["optimizer/count"] < 30

    damaged.unlink()
    assert train(tmp_path / "run", config.data.path, steps=30)["epoch"] == 1
    assert "1 " in caplog.text.splitlines()[-1]


def test_a_fault_in_the_validation_data_leaves_the_checkpoint(tmp_path, monkeypatch):
    data, workdir = tmp_path / "data", tmp_path / "run"
    for split, count in ("train", 8), ("val", 2):
        for kind in ("images", "masks"):
            (data / split / kind).mkdir(parents=True)
            for index in range(count):
                pixels = np.eye(8, dtype=np.uint8) * (1 if kind == "masks" else index + 10 * count)
                Image.fromarray(pixels).save(data / split / kind / f"{index}.png")
    settings = tiny.SETTINGS | {"data.source": "auto", "data.path": data, "data.num_classes": 2}
    settings |= {"train.steps": 2, "train.eval_epochs": 0}
    mask = data / "val/masks/1.png"
    sound, stray = mask.read_bytes(), Image.fromarray(np.eye(8, dtype=np.uint8) * 7)
    with monkeypatch.context() as patch:  # The mask goes bad while the run trains.
        patch.setattr("nlnet.training.progress.Progress.advance", lambda *_: stray.save(mask))
        with pytest.raises(UserError, match=r"1\.png"):
            nlnet.train("rectangles", workdir, settings)
    assert Run.open(workdir).checkpoints.read().step == 2

    mask.write_bytes(sound)
    assert "val_miou" in nlnet.train("rectangles", workdir, settings)
    assert [record["step"] for record in tiny.history(workdir)] == [1, 2]


def test_fine_tuning_resumes_without_its_starting_weights(tmp_path):
    first = shutil.copytree(tiny.ROOT / "tests/fixtures/format1/classification", tmp_path / "first")
    settings = {"model.weights": first, "model.first_projection": None, "train.steps": 1}
    config = nlnet.config.load(Run.open(first).config, settings | {"data.examples": 8})
    nlnet.train(config, tmp_path / "second")
    shutil.rmtree(first)
    assert nlnet.train(config, tmp_path / "second")["step"] == 1
