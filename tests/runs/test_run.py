import dataclasses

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


def test_other_data_at_the_same_path_is_refused(run):
    with pytest.raises(UserError, match="training examples: was 100, now 101"):
        dataclasses.replace(run, metadata=RunMetadata(("café", "thé"), 3, 101)).check_directory()


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "checkpoints"])
def test_another_programs_files_are_not_overwritten(run, tmp_path, name):
    (tmp_path / name).write_text('{"theirs": 1}')
    with pytest.raises(UserError, match=name):
        dataclasses.replace(run, path=run.path.parent).check_directory()


def test_a_torn_last_line_is_not_read(run):
    with run.metrics.path.open("a") as file:
        file.write('{"step": 2, "lo')
    assert run.metrics.read() == [{"step": 1}]
