"""The benchmark runs, and notices results that disagree. Nothing here asserts on a time."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
WITHOUT_TENSORFLOW = (
    "import runpy, sys; sys.modules.update(tensorflow=None); "
    "runpy.run_path('benchmark.py', run_name='__main__')"
)


def test_the_jax_part_needs_no_tensorflow():
    arguments = ["deviation", "--shrink=8", "--batch_size=2", "--rounds=1"]
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TENSORFLOW, *arguments],
        cwd=SCRIPTS,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "textbook Keras" in result.stdout


@pytest.mark.parametrize(("gradient", "agreed"), [(1.001, True), (1.1, False), (np.nan, False)])
def test_another_gradient_fails_the_run(monkeypatch, capsys, gradient, agreed):
    monkeypatch.syspath_prepend(SCRIPTS)
    from benchmarks import runner

    class Constant(runner.Implementation):
        def __init__(self, gradient):
            self.gradient = gradient

        def first_run(self):
            return runner.Outputs(np.ones(3), np.full(3, self.gradient))

        def run(self, times):
            pass

    benchmark = runner.Benchmark("Constants", {"ours": Constant(1.0), "theirs": Constant(gradient)})
    assert runner.run_benchmarks([benchmark], rounds=1, timeout=0) == agreed
    assert ("DISAGREES" not in capsys.readouterr().out) == agreed
