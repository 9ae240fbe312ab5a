"""However the batch is spread, and on either engine, a run is the same run.

Starting a framework takes most of the time, so each process runs several commands.
"""

import json
import shutil

import numpy as np
import pytest

from nlnet.cli import main
from nlnet.runs import Run
from nlnet.training.restore import restore_model
from tests.training import tiny
from tests.training.processes import commands, two_workers

ROUNDING = 2e-4
SHORT = {"train.steps": 5, "train.clip_norm": 0.5}
ACCUMULATED = SHORT | {"train.accumulate": 2}
SYNCHRONISED = SHORT | {"train.sync_batch_norm": True}
TWO_DEVICES = {"runtime.cpu_devices": 2}
OTHER = {"tensorflow": "jax", "jax": "tensorflow"}
BOTH_ENGINES = pytest.mark.parametrize("engine", OTHER)
RESNET = {"model.width": 2, "data.examples": 32, "train.batch_size": 8, "train.steps": 2}


def resnet_arguments(workdir):
    options = [f"--config.{name}={value}" for name, value in RESNET.items()]
    return ["train", "--config=quickstart", f"--workdir={workdir}", *options]


@pytest.fixture(scope="module")
def accumulated(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("accumulated")
    assert main(tiny.arguments(workdir, ACCUMULATED)) == 0
    return workdir


@pytest.fixture(scope="module")
def whole_batch(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    assert main(tiny.arguments(workdir, SYNCHRONISED)) == 0
    return workdir


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What each command gave on a machine with only JAX, and then on one with only TensorFlow.

    Each continues a run that the other engine began on two devices.
    """
    root = tmp_path_factory.mktemp("machines")

    def run_on(engine, **more):
        def train(name, settings):
            return tiny.arguments(root / engine / name, settings | TWO_DEVICES)

        named = {
            "begun": train("begun", SHORT | {"train.steps": 4, "runtime.backend": engine}),
            "synchronised": train("synchronised", SYNCHRONISED),
            "indivisible": train("indivisible", {"train.batch_size": 7}),
            "too large": train("too large", {"train.batch_size": 2**26}),
        }
        return commands(named | more, f"sys.modules[{OTHER[engine]!r}] = None")

    def take_over(workdir):
        return {
            "scored": ["eval", f"--workdir={workdir}"],
            "continued": tiny.arguments(workdir, ACCUMULATED),
        }

    assert main(tiny.arguments(root / "tensorflow/here", ACCUMULATED | {"train.steps": 4})) == 0
    return {
        "root": root,
        "jax": run_on(
            "jax", resnet=resnet_arguments(root / "resnet"), **take_over(root / "tensorflow/here")
        ),
        "tensorflow": run_on("tensorflow", **take_over(root / "jax/begun")),
    }
