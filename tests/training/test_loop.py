"""What the loop tells the user, on a stand-in for the engine's steps."""

import itertools

import pytest

from nlnet.cli import main
from nlnet.training.engines.base import Outcome
from nlnet.training.engines.tf_engine import TensorFlowEngine
from tests.training import tiny


@pytest.mark.parametrize(("input_seconds", "warnings"), [(0.5, 0), (5.0, 1)])
def test_slow_input_is_reported_once(tmp_path, monkeypatch, capsys, input_seconds, warnings):
    clock = itertools.count(step=10)
    monkeypatch.setattr("nlnet.training.loop.perf_counter", lambda: next(clock))
    monkeypatch.setattr(
        TensorFlowEngine, "trainer", lambda *_: lambda rates: Outcome(1.0, input_seconds)
    )
    assert main(tiny.arguments(tmp_path)) == 0
    output = capsys.readouterr()
    assert output.err.count("the devices wait for it 50% of the time") == warnings
    assert "step 2/12  epoch 0.5  loss 1.0000  0.8 images/s  0:01:40 left" in output.out


def test_quick_first_steps_do_not_lead_to_one_long_call(tmp_path, monkeypatch):
    lengths, clock = [], itertools.count(step=0.001)
    monkeypatch.setattr("nlnet.training.loop.perf_counter", lambda: next(clock))

    def take_steps(rates):
        lengths.append(len(rates))
        return Outcome(1.0, 0.0)

    monkeypatch.setattr(TensorFlowEngine, "trainer", lambda *_: take_steps)
    seldom = {"train.log_steps": 99, "train.checkpoint_steps": 99, "train.eval_epochs": 0}
    assert main(tiny.arguments(tmp_path, seldom | {"data.examples": 200})) == 0
    assert lengths == [1, 1, 1, 2, 4, 3]
