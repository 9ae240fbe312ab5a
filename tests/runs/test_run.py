import dataclasses
import json

import pytest

from nlnet.config import load, override
from nlnet.errors import UserError
from nlnet.runs import Run, RunMetadata


@pytest.fixture
def run(tmp_path):
    config = load("quickstart", {"model.nlconv_stages": (3, 4)})
    run = Run.create(tmp_path / "run", config, RunMetadata(("café", "thé"), 3, 100))
    run.metrics.append({"step": 1})
    return run


def changed(run, overrides):
    return dataclasses.replace(run, config=override(run.config, overrides))


def test_a_moved_run_opens_whole(run, tmp_path):
    moved = Run.open(run.path.rename(tmp_path / "moved"))
    assert (moved.config.to_dict(), moved.metadata) == (run.config.to_dict(), run.metadata)
    assert moved.metrics.read() == [{"step": 1}]


def test_a_change_of_recipe_is_refused_with_the_fields_that_differ(run):
    overrides = {"train.epochs": 50, "runtime.backend": "jax", "model.width": 4, "seed": 1}
    with pytest.raises(UserError) as refusal:
        changed(run, overrides).check_directory()
    assert str(refusal.value).split("\n  ")[1:] == [
        "model.width: was 8, now 4",
        "seed: was 0, now 1",
    ]


def test_other_starting_weights_are_refused_unless_the_first_have_gone(run, tmp_path):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    first.touch()
    second.touch()
    changed(run, {"model.weights": first}).write_config()
    with pytest.raises(UserError, match=r"model\.weights"):
        changed(run, {"model.weights": second}).check_directory()
    first.unlink()
    changed(run, {"model.weights": second}).check_directory()


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: None,
        lambda stored: [],
        lambda stored: stored | {"class_names": None},
        lambda stored: stored | {"channels": None},
        lambda stored: stored | {"format": None},
        lambda stored: stored | {"task": None},
        lambda stored: stored | {"train": None},
        lambda stored: stored | {"seed": None},
    ],
)
def test_a_damaged_config_is_named(run, damage):
    path = run.path / "config.json"
    path.write_text(json.dumps(damage(json.loads(path.read_text()))))
    with pytest.raises(UserError, match=r"config\.json"):
        Run.open(run.path)


@pytest.mark.parametrize("line", [b"{}", b"\xff\xfe{", b"null", b'{"step": 2, "loss": null}'])
def test_a_damaged_line_of_metrics_is_named(run, line):
    with run.metrics.path.open("ab") as file:
        file.write(line + b"\n")
    with pytest.raises(UserError, match=r"Line 2 of .*metrics\.jsonl"):
        run.metrics.read()


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "checkpoints"])
def test_another_programs_files_are_not_overwritten(run, tmp_path, name):
    (tmp_path / name).write_text('{"theirs": 1}')
    with pytest.raises(UserError, match=name):
        dataclasses.replace(run, path=run.path.parent).check_directory()


def test_a_torn_last_line_is_not_read(run):
    with run.metrics.path.open("a") as file:
        file.write('{"step": 2, "lo')
    assert run.metrics.read() == [{"step": 1}]


def test_what_the_data_filled_in_is_no_change_of_config(tmp_path):
    found = {"data.class_names": ("sky", "road"), "data.ignore_label": -1}
    given = {"data.class_names": (), "data.ignore_label": 255}
    Run.create(tmp_path, load("segment", found), RunMetadata(("a", "b"), replaced_settings=given))
    run = Run.open(tmp_path)
    assert run.complete(load("segment")).to_dict() == run.config.to_dict()
    assert run.complete(load("segment", {"data.ignore_label": 7})).data.ignore_label == 7
