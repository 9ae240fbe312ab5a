import os

import keras
import pytest

from nlnet.cli import main
from nlnet.config import load
from nlnet.models import build_model
from nlnet.runtime import onednn


@pytest.fixture(autouse=True)
def new_process_on_x86(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(os, "environ", {"TF_CPP_MIN_LOG_LEVEL": "2"})


@pytest.mark.parametrize(
    ("settings", "variables", "expected"),
    [
        ([], {}, "1"),
        ([], {"TF_ENABLE_ONEDNN_OPTS": "0"}, "0"),
        (["train.batch_size=1"], {}, "0"),
        (["train.batch_size=8", "train.accumulate=4", "runtime.cpu_devices=2"], {}, "0"),
        ([], {"TF_CONFIG": "{}"}, None),
    ],
)
def test_train_keeps_lone_images_from_it(monkeypatch, tmp_path, settings, variables, expected):
    monkeypatch.setattr("nlnet.training.trainer.train", lambda *_: None)
    os.environ.update(variables)
    options = [f"--config.{setting}" for setting in settings]
    assert main(["train", "--config=quickstart", f"--workdir={tmp_path}", *options]) == 0
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == expected


@pytest.mark.parametrize(
    ("name", "largest_too_small"), [("classify", 64), ("quickstart", 16), ("rectangles:unet", 32)]
)
@pytest.mark.parametrize("more", [0, 1])
def test_it_trains_only_networks_whose_maps_hold_a_kernel(name, largest_too_small, more):
    size = largest_too_small + more
    config = load(name, {"data.image_size": size, "model.width": 2})
    model = build_model(config.model, 2)
    maps = [layer.output for layer in model.layers if isinstance(layer, keras.layers.Conv2D)]
    shapes = keras.Model(model.input, maps).compute_output_shape((2, size, size, 3))
    assert min(shape[1] for shape in shapes) == 2 + more
    onednn.choose_for_run(config, training=True)
    assert os.environ["TF_ENABLE_ONEDNN_OPTS"] == str(more)
