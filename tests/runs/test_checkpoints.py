import errno
import io
import json
import os

import numpy as np
import pytest
from etils import epath

from nlnet.errors import UserError
from nlnet.runs import Checkpoint
from nlnet.runs.checkpoints import Checkpoints


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(epath.Path(tmp_path))
    for step, score in enumerate([0.2, 0.7, None, 0.7, 0.5], start=1):
        checkpoints.write(Checkpoint(step, {"model/w": np.full(5000, step, np.float32)}, score))
    return checkpoints


def test_numpy_alone_reads_a_checkpoint(checkpoints):
    with np.load(checkpoints.folder / "step_00000002.npz") as stored:
        assert json.loads(stored["header"].item()) == {"format": 2, "step": 2, "score": 0.7}
        assert (stored["model/w"] == 2).all()


def test_checkpoints_are_chosen_by_word_or_step(checkpoints):
    assert [checkpoints.read(which).step for which in ("latest", "best", "3")] == [5, 2, 3]
    with pytest.raises(UserError, match=r"\[1, 2, 3, 4, 5\]"):
        checkpoints.read("9")


def test_pruning_keeps_the_latest_and_the_best(checkpoints):
    checkpoints.prune(2)
    assert checkpoints.steps() == [2, 4, 5]


def test_the_weight_average_is_what_is_scored():
    state = {"model/w": 1, "average/w": 2, "optimizer/velocity/w": 3}
    assert Checkpoint(1, state).weights() == {"w": 2}


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-100],
        lambda content: content[:9000] + b"!" + content[9001:],
    ],
    ids=["empty", "cut off", "one byte changed"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(checkpoints, damage, caplog):
    newest = checkpoints.folder / "step_00000005.npz"
    newest.write_bytes(damage(newest.read_bytes()))
    assert checkpoints.read("latest").step == 4
    assert "step_00000005.npz is damaged" in caplog.text
    with pytest.raises(UserError, match="damaged"):
        checkpoints.read("5")


def test_a_later_format_is_refused_rather_than_skipped(checkpoints):
    np.savez(checkpoints.folder / "step_00000006.npz", header=json.dumps({"format": 3}))
    with pytest.raises(UserError, match="Upgrade nlnet"):
        checkpoints.read("latest")


def test_pickles_are_never_loaded(checkpoints, tmp_path):
    class MakesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    checkpoints.write(Checkpoint(6, {"model/w": np.array([MakesFile()])}))
    with pytest.raises(UserError, match="damaged"):
        checkpoints.read("6")
    assert not (tmp_path / "ran").exists()


def test_a_cut_off_best_checkpoint_is_an_error_and_no_other_takes_its_place(checkpoints):
    logged = Checkpoints(checkpoints.folder, lambda: {1: 0.2, 2: 0.7, 4: 0.7, 5: 0.5})
    os.truncate(checkpoints.folder / "step_00000002.npz", 1000)
    with pytest.raises(UserError, match=r"step_00000002\.npz is damaged"):
        logged.read("best")


@pytest.mark.parametrize("whole_reads_fail", [False, True])
def test_a_network_error_is_not_damage_and_cannot_cost_the_best(
    checkpoints, monkeypatch, whole_reads_fail
):
    class Flaky(io.BytesIO):
        def read(self, size=-1):
            if whole_reads_fail or self.tell() or size >= 0:
                raise OSError(errno.ECONNRESET, "Connection reset")
            return super().read()

    best, path_type = checkpoints.folder / "step_00000002.npz", type(checkpoints.folder)
    content, opened = best.read_bytes(), path_type.open
    monkeypatch.setattr(
        path_type, "open", lambda path, *a: Flaky(content) if path == best else opened(path, *a)
    )
    if whole_reads_fail:
        with pytest.raises(OSError, match="Connection reset"):
            checkpoints.prune(2)
    else:
        checkpoints.prune(2)
    assert checkpoints.steps() == ([1, 2, 3, 4, 5] if whole_reads_fail else [2, 4, 5])


def test_a_pending_checkpoint_is_told_from_its_header(checkpoints, monkeypatch):
    checkpoints.write(Checkpoint(6, {"model/w": np.zeros(3)}, pending={"step": 6}))
    monkeypatch.delattr(Checkpoints, "_load")
    assert [checkpoints.is_pending(step) for step in (5, 6, 7)] == [False, True, False]
