"""A run that takes a second, and uses every kind of state and augmentation."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from nlnet.runs import Run

ROOT = Path(__file__).parents[2]
SETTINGS = {
    "model.depth": 2,
    "model.width": 2,
    "data.image_size": 32,
    "data.examples": 36,  # 4 steps to an epoch, and 9 examples to validate
    "data.flip": True,
    "data.scale": 1.3,
    "data.color_jitter": 0.1,
    "train.batch_size": 8,
    "train.steps": 12,
    "train.optimizer": "sgd",
    "train.learning_rate": 0.05,
    "train.average_decay": 0.5,
    "train.log_steps": 1,
    "train.checkpoint_steps": 3,
}


def arguments(workdir, overrides=None):
    options = [f"--config.{name}={value}" for name, value in (SETTINGS | (overrides or {})).items()]
    return ["train", "--config=rectangles:tsc_net", f"--workdir={workdir}", *options]


@contextlib.contextmanager
def process(argv, env=None, prelude=""):
    """The command line in a process of its own, after some Python statements."""
    program = f"import sys\n{prelude}\nfrom nlnet.cli import main\nsys.exit(main())"
    inherited = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    with subprocess.Popen(
        [sys.executable, "-c", program, *argv],
        cwd=ROOT,
        env=inherited | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as started:
        try:
            yield started
        finally:
            started.kill()


def finish(started, status=0):
    output, errors = started.communicate(timeout=400)
    assert started.returncode == status, errors
    return output, errors


def run(argv, env=None, prelude="", status=0):
    with process(argv, env, prelude) as started:
        return finish(started, status)


@contextlib.contextmanager
def two_workers(argv, prelude=""):
    """Two processes on loopback, with either engine's variables."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]

    def variables(index):
        cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        return {
            "TF_CONFIG": json.dumps(cluster),
            "JAX_COORDINATOR_ADDRESS": addresses[0],
            "JAX_NUM_PROCESSES": "2",
            "JAX_PROCESS_ID": str(index),
        }

    with (
        process(argv, variables(0), prelude) as chief,
        process(argv, variables(1), prelude) as other,
    ):
        yield chief, other


def wait_until(condition, *processes):
    deadline = time.monotonic() + 400
    while not condition():
        for started in processes:
            assert started.poll() is None, started.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_checkpoint(workdir):
    return any(Path(workdir).glob("checkpoints/*.npz"))


def history(workdir):
    """The metrics that do not depend on the clock."""
    lines = Path(workdir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"images_per_second": 0} for line in lines]


def assert_same_state(workdir, reference, tolerance=0.0):
    ours, theirs = (Run.open(path).checkpoints.read() for path in (workdir, reference))
    assert (ours.step, ours.state.keys()) == (theirs.step, theirs.state.keys())
    for name, array in ours.state.items():
        np.testing.assert_allclose(array, theirs.state[name], tolerance, tolerance, err_msg=name)
