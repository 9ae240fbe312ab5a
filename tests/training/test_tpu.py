"""What can be checked of a TPU run without a TPU."""

from pathlib import Path
from unittest import mock

import pytest
import tensorflow as tf

from nlnet.config import load
from nlnet.data import NOISE, open_source
from nlnet.errors import UserError
from nlnet.runs.checkpoints import scored_weights
from nlnet.runtime import hardware
from nlnet.tasks import create_task
from nlnet.training.engines.base import create_engine
from nlnet.training.engines.tf_strategy import create_strategy
from nlnet.training.restore import model_in
from nlnet.training.step import TrainingStep, infer

CONFIGS = sorted(path.stem for path in (Path(__file__).parents[2] / "configs").glob("*.py"))


@pytest.fixture
def tpu(monkeypatch):
    """Stands in for each call of TensorFlow's that would reach a TPU, and records the order."""
    calls = mock.Mock()
    monkeypatch.delenv("TPU_NAME", raising=False)
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", calls.resolve)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", calls.connect)
    monkeypatch.setattr(tf.config, "list_logical_devices", calls.devices)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.initialize)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", calls.strategy)
    return calls


def runtime(**values):
    return load("quickstart", {f"runtime.{name}": value for name, value in values.items()}).runtime


def test_a_pod_is_connected_to_and_then_initialised(tpu, monkeypatch):
    monkeypatch.setenv("TPU_NAME", "slice")
    assert create_strategy(runtime()) is tpu.strategy.return_value
    resolver = tpu.resolve.return_value
    assert tpu.mock_calls == [
        mock.call.resolve(tpu="slice"),
        mock.call.connect(resolver),
        mock.call.devices("TPU"),
        mock.call.initialize(resolver),
        mock.call.strategy(resolver),
    ]


def test_a_tpu_vm_uses_its_own_chips(tpu):
    create_strategy(runtime(strategy="tpu"))
    tpu.resolve.assert_called_once_with(tpu="local")
    tpu.connect.assert_not_called()


def test_a_tpu_without_its_runtime_is_no_reason_to_use_the_cpu(tpu, monkeypatch):
    monkeypatch.setattr(hardware, "has_tpu", lambda: True)
    tpu.devices.return_value = []
    with pytest.raises(UserError, match="pip install tensorflow-tpu"):
        create_strategy(runtime())


def test_a_pod_refuses_data_that_needs_python():
    config = load("quickstart")
    engine = create_engine(config.runtime)
    engine._has_remote_hosts = True
    with pytest.raises(UserError, match="Turn it into a TFDS data set"):
        engine.trainer(None, open_source(config), 0)


@pytest.mark.parametrize(("device", "found"), [("0x0063", True), ("0x0042", False)])
def test_a_tpu_is_told_from_googles_network_card(tmp_path, device, found):
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot/vendor").write_text("0x1ae0\n")
    (tmp_path / "slot/device").write_text(f"{device}\n")
    assert hardware.has_tpu(tmp_path) == found


def test_precision_follows_the_hardware():
    found = [("TPU", None), ("GPU", 9.0), ("GPU", 7.5), ("GPU", 6.1), ("CPU", None)]
    chosen = [hardware.choose_precision("auto", *device) for device in found]
    assert chosen == ["bfloat16", "bfloat16", "float16", "float32", "float32"]


@pytest.mark.parametrize("name", CONFIGS)
def test_every_configs_steps_lower_to_xla_with_static_shapes(name, monkeypatch):
    monkeypatch.setattr("nlnet.ops.compilation.has_only_cpus", lambda: False)
    config = load(name)
    smaller = {"model.depth": 2} if config.task == "segmentation" else {"model.name": "resnet18"}
    config = load(name, smaller | {"model.width": 2, "data.image_size": 32})
    model = model_in("bfloat16", config, 3, 3)
    step = TrainingStep(model, create_task(config, 3), create_engine(config.runtime))
    state = tf.nest.map_structure(tf.constant, step.initial_state())
    batch = {
        "image": tf.zeros((2, 32, 32, 3), tf.uint8),
        "label": tf.zeros((2, 32, 32) if config.task == "segmentation" else (2,), tf.int32),
        "noise": tf.zeros((2, NOISE)),
    }

    @tf.function(jit_compile=True, autograph=False)
    def both_steps(state, batch, rate):
        return step(state, batch, rate), infer(model, scored_weights(state), batch["image"])

    # XLA refuses string and host operations, and marks a dynamic dimension with "<=".
    program = both_steps.experimental_get_compiler_ir(state, batch, tf.ones(()))("hlo")
    assert "bf16[" in program
    assert "<=" not in program
