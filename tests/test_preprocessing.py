"""The same files give the same pixels on every path, from training to the exported models."""

import io

import imagecodecs
import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
import tifffile
from ai_edge_litert.interpreter import Interpreter
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps

import nlnet
from nlnet import models
from nlnet.config import image_size, override
from nlnet.data import Shard, open_source
from nlnet.data.loaders import factory
from nlnet.data.loaders.sampling import Sampler
from nlnet.data.preprocess import Preprocess, to_8_bits
from nlnet.runs import Checkpoint, Run, RunMetadata
from nlnet.runs.run import NETWORK
from tests.data.helpers import configure, encoded, noise, prepare_tfds, scored, take, turned, write

SIZE, HEIGHT, WIDTH = 16, 136, 184
# Noise, since it shows every difference between two filters.
FILES = [
    encoded(noise(HEIGHT, WIDTH, 0), "JPEG", quality=95),
    encoded(noise(HEIGHT, WIDTH, 1)[..., 0], "JPEG", progressive=True),
    turned(noise(HEIGHT, WIDTH, 2)),
    encoded(noise(HEIGHT, WIDTH, 3, channels=4), "PNG"),
    encoded(noise(HEIGHT, WIDTH, 4)[..., 0] > 127, "PNG"),
]
FIELDS = {"image_size": SIZE, "eval_crop": 0.875, "min_crop_area": 0.35, "val_fraction": 0.0}


def shown(content):
    """The reference decoder."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image).convert("RGB"))


PICTURES = np.stack([shown(content) for content in FILES])


def resized(crop):
    """The reference resize: a triangle as wide as two new pixels, in float64."""

    def weights(old):
        distances = (np.arange(old) + 0.5) / old - (np.arange(SIZE)[:, None] + 0.5) / SIZE
        triangle = np.maximum(1 - np.abs(distances) * min(old, SIZE), 0)
        return triangle / triangle.sum(1, keepdims=True)

    rows, columns = map(weights, crop.shape[:2])
    return np.einsum("ih,hwc,jw->ijc", rows, crop, columns, optimize=True)


CENTRES = np.stack([resized(picture[8:127, 32:151]) for picture in PICTURES])  # 0.875 × 136 = 119


def deviation(images):
    """Each image's mean 5×5 deviation, which is what NLConv measures."""
    windows = sliding_window_view(np.asarray(images, float), (5, 5), axis=(1, 2))
    return windows.std((-2, -1)).mean((1, 2, 3))


def assert_matches(found, expected, atol):
    """The reference is not rounded, so 0.5 means exactly right."""
    np.testing.assert_allclose(np.asarray(found, float), expected, atol=atol + 0.01)
    np.testing.assert_allclose(deviation(found), deviation(expected), rtol=0.02)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files, each its own class, in class folders, an .npz file and TFDS records."""
    folder, count = tmp_path_factory.mktemp("sources"), len(FILES)
    for label, content in enumerate(FILES):
        write(folder / "files" / str(label) / "image.jpg", content)
    np.savez(folder / "arrays.npz", images=PICTURES, labels=np.arange(count))
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=5)}
    examples = [{"image": io.BytesIO(FILES[label]), "label": label} for label in range(count)]
    prepare_tfds(folder, "records", features, {"train": examples})
    return folder


@pytest.fixture(params=["files", "files without TensorFlow", "arrays", "records"])
def configured(request, folder, monkeypatch):
    if "without" in request.param:
        monkeypatch.setattr(factory, "is_installed", lambda _: False)
    source = {
        "files": {"path": folder / "files"},
        "arrays": {"path": folder / "arrays.npz"},
        "records": {"path": folder, "tfds_name": "records"},
    }[request.param.split()[0]]
    return lambda **fields: configure(batch_size=len(FILES), **FIELDS, **source, **fields)


@pytest.mark.parametrize("cache_gb", [0.0, 1.0])
def test_random_training_crops(configured, cache_gb):
    config = configured(crop="resized", cache_gb=cache_gb)
    preprocess, sampler = Preprocess.from_config(config), Sampler(0, len(FILES), len(FILES))
    for epoch, batch in enumerate(take(open_source(config).splits["train"], 4)):
        _, draws = sampler.noise(epoch, np.arange(len(FILES)))
        boxes = [preprocess.training_box(HEIGHT, WIDTH, draw) for draw in draws]
        crops = [box.crop(PICTURES[n]) for box, n in zip(boxes, batch["label"], strict=True)]
        assert_matches(batch["image"], [resized(crop) for crop in crops], atol=1)


def test_evaluation_and_training_without_random_crops(configured):
    split = open_source(configured(crop="none")).splits["train"]
    images, labels = zip(*scored(split), strict=True)
    assert_matches(images, CENTRES[list(labels)], atol=0.5)
    (batch,) = take(split, 1)
    assert_matches(batch["image"], CENTRES[batch["label"]], atol=1)


def mirror_run(folder, **fields):
    """A run whose logits are its input pixels and a last 0, so that its answers show them."""
    config = override(configure(**FIELDS | fields), {"model.file": NETWORK})
    pixels = keras.Input((*image_size(config), 3))
    flat = keras.layers.Reshape((-1, 1))(keras.layers.Rescaling(1 / 64)(pixels))
    logits = keras.layers.Flatten()(keras.layers.ZeroPadding1D((0, 1))(flat))
    run = Run.create(folder, config, RunMetadata(tuple(map(str, range(logits.shape[-1]))), 3))
    models.save_network(keras.Model(pixels, logits), run.path / NETWORK)
    run.checkpoints.write(Checkpoint(1, {}))
    return run.path


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return mirror_run(tmp_path_factory.mktemp("run"))


def seen(answer, size=(SIZE, SIZE)):
    probabilities = np.asarray(answer["probabilities"], float)
    return 64 * np.log(probabilities[:, :-1] / probabilities[:, -1:]).reshape(-1, *size, 3)


def test_predictions_of_files_pillow_images_and_arrays(workdir, folder):
    predictor, paths = nlnet.load(workdir), sorted(folder.glob("files/*/*"))
    for images in (paths, [Image.open(io.BytesIO(content)) for content in FILES], PICTURES):
        assert_matches(seen(predictor.predict(images)), CENTRES, atol=0.5)


def test_both_signatures_of_the_saved_model(workdir, tmp_path):
    nlnet.export(workdir, tmp_path)
    signatures = tf.saved_model.load(tmp_path).signatures
    for name, images in [("serving_default", PICTURES), ("serving_bytes", FILES)]:
        assert_matches(seen(signatures[name](tf.constant(images))), CENTRES, atol=0.5)


def test_the_litert_model(workdir, tmp_path):
    nlnet.export(workdir, tmp_path, format="tflite")
    run = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner("serving_default")
    image = PICTURES[:1, :18, :18]  # It takes the one size that needs only the crop.
    assert_matches(seen(run(images=image)), image[:, 1:17, 1:17], atol=0)


WIDE = (12, 20)
RAW = np.random.default_rng(0).integers(0, 4096, (2, *WIDE, 3)).astype(np.uint16)
RANGES = {"limits": (500.0, 3000.0, 0.0, 4095.0, 7.0, 2000.0), "per_file": "per_file"}


def scaled(kind):
    """The reference, in float64. Of 240 values, the second from each end is 0.5% inside."""
    if kind == "limits":
        low, high = np.reshape(RANGES[kind], (3, 2)).T
    else:
        low, high = np.sort(RAW.reshape(2, 1, -1, 3), 2).transpose(2, 0, 1, 3)[[1, -2], :, None]
    return 255 * ((RAW.astype(float) - low) / (high - low)).clip(0, 1)


@pytest.mark.parametrize("source", ["files", "arrays", "records"])
def test_the_loaders_measure_and_apply_a_value_range(source, tmp_path):
    fields = {"path": tmp_path, "image_size": WIDE, "val_fraction": 0.0, "batch_size": 2}
    if source == "files":
        write(tmp_path / "0" / "a.png", imagecodecs.png_encode(RAW[0]))
        tifffile.imwrite(write(tmp_path / "1" / "b.tif"), RAW[1])
    elif source == "arrays":
        fields["path"] = tmp_path / "a.npz"
        np.savez(fields["path"], images=RAW, labels=[0, 1])
    else:
        image, label = tfds.features.Image(dtype=np.uint16), tfds.features.ClassLabel(num_classes=2)
        files = [io.BytesIO(imagecodecs.png_encode(each)) for each in RAW]
        examples = {"train": [{"image": files[n], "label": n} for n in range(2)]}
        prepare_tfds(tmp_path, "deep", {"image": image, "label": label}, examples)
        fields["tfds_name"] = "deep"
    assert open_source(configure(**fields)).settings["data.value_range"] == (RAW.min(), RAW.max())
    for kind in RANGES if source != "records" else ["limits"]:  # Each pipeline takes a second.
        split = open_source(configure(value_range=RANGES[kind], **fields)).splits["train"]
        images, labels = zip(*scored(split), strict=True)
        assert_matches(images, scaled(kind)[list(labels)], atol=0.5)
    (batch,) = take(split, 1)
    assert_matches(batch["image"], scaled(kind)[batch["label"]], atol=0.5)


def test_float_records_are_read_as_floats(tmp_path):
    grey = RAW[0, ..., :1].astype(np.float32)
    image = tfds.features.Image(shape=grey.shape, dtype=np.float32)
    features = {"image": image, "label": tfds.features.ClassLabel(num_classes=2)}
    prepare_tfds(tmp_path, "floats", features, {"train": [{"image": grey, "label": 0}]})
    source = open_source(configure(path=tmp_path, tfds_name="floats", image_size=WIDE))
    [(pixels, _)] = scored(source.splits["train"])
    expected = 255 * (grey - grey.min()) / np.ptp(grey)
    assert_matches([pixels], [expected.repeat(3, -1)], atol=0.5)


@pytest.mark.parametrize("kind", RANGES)
def test_raw_values_give_the_same_pixels_in_predict_and_every_export(kind, tmp_path):
    workdir = mirror_run(tmp_path / "run", image_size=WIDE, eval_crop=1.0, value_range=RANGES[kind])
    files = [imagecodecs.png_encode(each) for each in RAW]
    paths = [write(tmp_path / f"{n}.png", content) for n, content in enumerate(files)]
    opened, floats = [Image.open(path) for path in paths], RAW.astype(np.float32)
    opened[0].load()
    predictor, out, expected = nlnet.load(workdir), tmp_path / "out", scaled(kind)
    answers = [predictor.predict(images) for images in (paths, opened, RAW, floats)]
    for format in ("savedmodel", "tflite", "keras"):
        nlnet.export(workdir, out, format)
    signatures = tf.saved_model.load(out).signatures
    pixels = np.rint(expected).astype(np.uint8)
    for name, images in [("default", floats), ("bytes", files), ("uint8", pixels)]:
        answers.append(signatures[f"serving_{name}"](tf.constant(images)))
    lite = Interpreter(str(out / "model.tflite")).get_signature_runner("serving_default")
    answers += [lite(images=floats[:1]), predictor.predict(pixels)]
    logits = keras.saving.load_model(out / "model.keras")(floats if kind == "limits" else pixels)
    for answer in (*answers, {"probabilities": keras.ops.softmax(logits)}):
        found = seen(answer, WIDE)
        assert_matches(found, expected[: len(found)], atol=0.5)
    floats[0, 0, 0] = np.nan, -9999, -np.inf
    for answer in predictor.predict(floats), lite(images=floats[:1]):
        np.testing.assert_allclose(seen(answer, WIDE)[0, 0, 0], 0, atol=0.01)
    if kind == "per_file":
        volume = to_8_bits(floats, "volume", "per_file")
        assert_matches(seen(signatures["serving_volume"](tf.constant(floats)), WIDE), volume, 0)


def test_classes_that_differ_only_in_grain_are_learnt_from_jpegs(tmp_path):
    """By the simplest learner that measures deviation: the nearest class mean."""
    random = np.random.default_rng(0)
    for label, grain in enumerate([10, 17, 29]):
        for number in range(10):
            grey = random.normal(128, grain, (68, 92)).clip(0, 255).astype(np.uint8)
            write(tmp_path / str(label) / f"{number}.jpg", encoded(grey, "JPEG", quality=90))
    fields = FIELDS | {"image_size": 32, "crop": "resized", "path": tmp_path}
    split = open_source(configure(batch_size=30, **fields)).splits["train"]
    (batch,) = take(split, 1)
    means = [np.log(deviation(batch["image"][batch["label"] == n])).mean() for n in range(3)]
    images, labels = next(split.evaluation_batches(30, Shard()))
    assert np.abs(np.log(deviation(images))[:, None] - means).argmin(1).tolist() == labels
