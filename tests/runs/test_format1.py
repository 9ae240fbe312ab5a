"""What a release stored opens whole in every later version."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import nlnet
from nlnet.cli import main
from nlnet.data import read_catalog
from nlnet.runs import Run

FIXTURES = Path(__file__).parents[1] / "fixtures/format1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture(params=EXPECTED)
def workdir(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / request.param)


def test_a_run_scores_the_same_and_resumes(workdir):
    expected = EXPECTED[workdir.name]
    scores = nlnet.evaluate(workdir, checkpoint="best")
    for name, value in expected["scores"].items():
        assert scores[name] == pytest.approx(value, rel=1e-4), name

    arguments = [*expected["arguments"], f"--workdir={workdir}", "--config.train.steps=9"]
    assert main(["train", *arguments]) == 0
    history = Run.open(workdir).metrics.read()
    assert [record["step"] for record in history] == [3, 6, 9]
    assert history[-1]["loss"] == pytest.approx(expected["loss_at_step_9"], rel=1e-3)
    assert json.loads((workdir / "config.json").read_text())["format"] == 2


def test_a_run_exports_what_its_keras_file_computes(workdir, tmp_path):
    nlnet.export(workdir, tmp_path / "exported")
    config = Run.open(workdir).config
    size, validation = config.data.image_size, read_catalog(config).splits["val"]
    images = np.stack([validation.image(index)[:size, :size] for index in range(2)])
    served = tf.saved_model.load(str(tmp_path / "exported")).signatures["serving_default"]
    stored = keras.saving.load_model(FIXTURES / f"{workdir.name}.keras")
    expected = keras.ops.softmax(stored(images))
    np.testing.assert_allclose(served(images=images)["probabilities"], expected, atol=1e-5)
