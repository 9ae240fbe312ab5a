import errno
import os
import shutil
import signal

import pytest

from nlnet.cli import main
from nlnet.runs import Run
from nlnet.tasks.segmentation import Segmentation
from tests.training import tiny

# Kills the process at the nth call of a function that it uses.
KILL_AT = """
import itertools, os, signal
import {module}
calls, original = itertools.count(1), {module}.{function}
def doomed(*args):
    if next(calls) == {nth}:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*args)
{module}.{function} = doomed
"""


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("reference")
    assert main(tiny.arguments(workdir)) == 0
    return workdir


def assert_resumes_exactly(workdir, reference):
    assert main(tiny.arguments(workdir)) == 0
    tiny.assert_same_state(workdir, reference)
    assert tiny.history(workdir) == tiny.history(reference)
    ours, theirs = Run.open(workdir).checkpoints, Run.open(reference).checkpoints
    assert (ours.steps(), ours.best_step()) == (theirs.steps(), theirs.best_step())


def test_a_run_killed_again_and_again_ends_bit_identical(reference, tmp_path):
    def killed_at(module, function, nth):
        prelude = KILL_AT.format(module=module, function=function, nth=nth)
        tiny.run(tiny.arguments(tmp_path), prelude=prelude, status=-signal.SIGKILL)
        return Run.open(tmp_path).checkpoints.steps()

    # config.json, metrics.jsonl and the checkpoint of step 3 are synced before that of step 4.
    assert killed_at("os", "fsync", 4) == [3]
    assert list(tmp_path.glob("checkpoints/*.partial"))
    assert killed_at("nlnet.runs.metrics", "MetricsFile.append", 5) == [3, 4, 6]
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 8, "lo')
    assert killed_at("nlnet.runs.checkpoints", "Checkpoints.prune", 1)[-1] == 8
    assert Run.open(tmp_path).checkpoints.read().pending  # saved before its evaluation

    assert_resumes_exactly(tmp_path, reference)
    assert not list(tmp_path.glob("checkpoints/*.partial"))


def test_sigterm_saves_and_a_second_trainer_is_refused_until_then(tmp_path, capsys):
    endless = tiny.arguments(tmp_path, {"train.steps": 10**6, "train.checkpoint_steps": 10**6})
    with tiny.process(endless) as trainer:
        tiny.wait_until(lambda: tiny.has_checkpoint(tmp_path), trainer)
        assert main(endless) == 1
        assert "Another process is training" in capsys.readouterr().err
        trainer.terminate()
        _, errors = tiny.finish(trainer, status=128 + signal.SIGTERM)
    step = Run.open(tmp_path).checkpoints.read().step
    assert errors == f"Stopped and saved at step {step}. The same command resumes.\n"
    assert tiny.history(tmp_path)[-1]["step"] == step


def test_ctrl_c_during_an_evaluation_leaves_it_for_the_next_start(reference, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Segmentation, "tally", lambda *_: signal.raise_signal(signal.SIGINT))
        assert main(tiny.arguments(tmp_path)) == 128 + signal.SIGINT
    checkpoint = Run.open(tmp_path).checkpoints.read()
    assert (checkpoint.step, checkpoint.score) == (4, None)
    assert_resumes_exactly(tmp_path, reference)


def test_a_full_disk_costs_the_steps_since_the_last_save(reference, tmp_path, monkeypatch, capsys):
    def fsync(descriptor):
        if (tmp_path / "checkpoints/step_00000004.npz").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert main(tiny.arguments(tmp_path)) == 1
    assert "No space left on device. The checkpoint of step 4 is intact" in capsys.readouterr().err
    assert_resumes_exactly(tmp_path, reference)


def test_a_damaged_newest_checkpoint_is_set_aside(reference, tmp_path, capsys):
    workdir = shutil.copytree(reference, tmp_path / "run")
    os.truncate(workdir / "checkpoints/step_00000012.npz", 1000)
    assert_resumes_exactly(workdir, reference)
    output = capsys.readouterr()
    assert "step_00000012.npz is damaged" in output.err
    assert "Resuming from step 9" in output.out
    assert (workdir / "checkpoints/step_00000012.damaged").stat().st_size == 1000


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(
    reference, tmp_path, monkeypatch, capsys
):
    workdir = shutil.copytree(reference, tmp_path / "run")
    monkeypatch.setattr("nlnet.training.schedule.Schedule.learning_rate", lambda *_: float("inf"))
    assert main(tiny.arguments(workdir, {"train.steps": 20})) == 1
    assert "finite by step 14. The checkpoint of step 12 is intact" in capsys.readouterr().err
    tiny.assert_same_state(workdir, reference)


def test_the_process_ends_after_a_crash_while_images_are_still_being_read_ahead(tmp_path):
    slow_reads_and_a_bug = """
import time
from nlnet.data.loaders.python_loader import ExampleSplit
from nlnet.training.loop import Loop
quick = ExampleSplit._stack
ExampleSplit._stack = lambda *arguments: time.sleep(3) or quick(*arguments)
Loop._finish_record = lambda *_: 1 / 0
"""
    _, errors = tiny.run(tiny.arguments(tmp_path), prelude=slow_reads_and_a_bug, status=1)
    assert "ZeroDivisionError" in errors
