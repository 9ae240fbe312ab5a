import io
import json
import pickle
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from nlnet.config import from_values
from nlnet.data.decoding.images import read_image
from nlnet.errors import UserError
from nlnet.models import build_model
from nlnet.runs import Checkpoint, Run, RunMetadata
from nlnet.serving.export import export
from nlnet.tasks.upsampling import upsample
from tests.models.weights import arrays
from tests.serving.runs import NAMES, contents, photo, trained

IMAGES = np.stack([photo(30, 45, seed) for seed in range(3)])
TILES = np.stack([photo(40, 40, seed, channels=1) for seed in range(2)])


def encoded(image, format, mode=None):
    file = io.BytesIO()
    Image.fromarray(image).convert(mode).save(file, format)
    return file.getvalue()


def decoded(file, channels=3):
    with tempfile.NamedTemporaryFile(buffering=0) as stored:
        stored.write(file)
        return read_image(stored.name, channels)


FILES = [
    encoded(IMAGES[0], "JPEG"),
    encoded(IMAGES[1], "JPEG", "L"),
    encoded(IMAGES[2], "JPEG", "CMYK"),
    encoded(IMAGES[0], "PNG", "P"),
    encoded(IMAGES[1], "PNG", "L"),
    encoded(photo(30, 45, channels=4), "PNG"),
    encoded(IMAGES[2], "BMP"),
    encoded(IMAGES[0], "GIF"),
]
OF_TWO_SIZES = [FILES[0], encoded(photo(50, 20), "PNG")]
TILE_FILES = [encoded(TILES[0, ..., 0], "PNG"), encoded(photo(40, 40), "BMP")]
REQUESTS = {
    "pixels": ("serving_default", IMAGES),
    "files": ("serving_bytes", FILES),
    "two sizes": ("serving_bytes", OF_TWO_SIZES),
    "names": ("class_names", None),
}
TILE_REQUESTS = {
    "pixels": ("serving_default", TILES),
    "files": ("serving_bytes", TILE_FILES),
    "sheet": ("serving_default", photo(40, 80, channels=1)[None]),
    "sheet file": ("serving_bytes", FILES[:1]),
}
CASES = {
    "classification": ({"task": "classification", "nlconv": True}, REQUESTS),
    "segmentation": ({"task": "segmentation", "nlconv": True}, REQUESTS),
    "tiled": ({"task": "segmentation", "channels": 1, "tile_size": 40}, TILE_REQUESTS),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    cases = {}
    for name, (settings, requests) in CASES.items():
        folder = tmp_path_factory.mktemp(name)
        case = trained(folder / "run", **settings)
        export(folder / "run", folder / "export")
        (folder / "requests.pickle").write_bytes(pickle.dumps(requests))
        cases[name] = types.SimpleNamespace(folder=folder, logits=case.logits)
    server = Path(__file__).with_name("v1_server.py")
    exports = [case.folder / "export" for case in cases.values()]
    subprocess.run([sys.executable, "-P", server, *exports], check=True)
    for case in cases.values():
        case.replies = pickle.loads((case.folder / "replies.pickle").read_bytes())
    return cases


def assert_answers(reply, case, images, tolerance=1e-4):
    logits = np.concatenate([case.logits(image[None]) for image in images])
    if logits.ndim == 4:
        logits = np.stack([upsample(each, images[0].shape[:2]) for each in logits])
    assert reply["probabilities"].dtype == np.float32
    np.testing.assert_allclose(reply["probabilities"], tf.nn.softmax(logits), atol=tolerance)
    np.testing.assert_array_equal(reply["classes"], reply["probabilities"].argmax(axis=-1))


@pytest.mark.parametrize("name", ["classification", "segmentation"])
def test_a_server_answers_as_the_evaluation_does(served, name):
    case = served[name]
    assert_answers(case.replies["pixels"], case, IMAGES)
    assert_answers(case.replies["files"], case, [decoded(file) for file in FILES], tolerance=5e-3)
    assert [name.decode() for name in case.replies["names"]["class_names"]] == list(NAMES)


def test_only_a_classifier_takes_files_of_two_sizes_at_once(served):
    case = served["classification"]
    assert_answers(case.replies["two sizes"], case, [decoded(file) for file in OF_TWO_SIZES])
    assert "shape" in served["segmentation"].replies["two sizes"]


def test_a_model_of_tiles_takes_nothing_else(served):
    case = served["tiled"]
    assert_answers(case.replies["pixels"], case, TILES)
    assert_answers(case.replies["files"], case, [decoded(file, 1) for file in TILE_FILES], 5e-3)
    assert "takes 40x40 pixels only" in case.replies["sheet"]
    assert "takes 40x40 pixels only" in case.replies["sheet file"]


def test_the_saved_model_needs_neither_xla_nor_python(served):
    graph = (served["classification"].folder / "export" / "saved_model.pb").read_bytes()
    assert b"Conv2D" in graph
    assert not [
        word for word in (b"_XlaMustCompile", b"XlaOptimizationBarrier", b"PyFunc") if word in graph
    ]


@pytest.mark.parametrize(
    ("name", "shape"),
    [("classification", (18, 18, 3)), ("segmentation", (16, 16, 3)), ("tiled", (40, 40, 1))],
)
def test_litert_answers_as_the_saved_model_does(served, name, shape, tmp_path):
    folder = served[name].folder
    export(folder / "run", tmp_path, format="tflite")
    interpreter = Interpreter(str(tmp_path / "model.tflite"))  # has the built-in operations only
    images = photo(*shape[:2], channels=shape[2])[None]
    reply = interpreter.get_signature_runner("serving_default")(images=images)
    saved = tf.saved_model.load(folder / "export")
    expected = saved.signatures["serving_default"](images=tf.constant(images))
    np.testing.assert_allclose(reply["probabilities"], expected["probabilities"], atol=2e-3)
    assert np.mean(reply["classes"] == expected["classes"]) > 0.99


def test_a_mixed_precision_run_exports_float32_at_the_size_of_its_weights(tmp_path):
    values = {"model.name": "unet", "model.depth": 4, "runtime.precision": "bfloat16"}
    config = from_values("segmentation", values)
    weights = arrays(build_model(config.model, 3, channels=5))
    run = Run.create(tmp_path / "run", config, RunMetadata(NAMES, channels=5))
    state = {f"{part}/{path}": a for path, a in weights.items() for part in ("model", "average")}
    run.checkpoints.write(Checkpoint(1, state))
    export(run.path, tmp_path / "out")
    size = sum(map(len, contents(tmp_path / "out").values()))
    assert 1 < size / sum(array.nbytes for array in weights.values()) < 1.1
    assert set(tf.saved_model.load(tmp_path / "out").signatures) == {
        "serving_default",
        "class_names",
    }


def test_the_keras_file_is_the_chosen_checkpoints_model(tmp_path):
    case = trained(tmp_path / "run", "segmentation")
    earlier = case.run.checkpoints.read().state
    case.run.checkpoints.write(Checkpoint(9, {name: 0 * array for name, array in earlier.items()}))
    export(case.run.path, tmp_path / "out", checkpoint="5", format="keras")
    model = keras.saving.load_model(tmp_path / "out" / "model.keras")
    np.testing.assert_allclose(model(IMAGES), case.model(IMAGES), atol=1e-6)
    assert json.loads((tmp_path / "out" / "class_names.json").read_text()) == list(NAMES)


def test_the_run_directory_is_no_place_to_export_to(tmp_path):
    trained(tmp_path, "segmentation")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="holds files that nlnet export did not write"):
        export(tmp_path, tmp_path)
    assert contents(tmp_path) == before
