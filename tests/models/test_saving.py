import json
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.saving import serialization_lib

from nlnet import models
from nlnet.errors import UserError
from nlnet.layers.normalization import synchronized
from nlnet.models.custom import saving
from tests.models import own
from tests.models.weights import pixels

IMAGES = pixels(4, *own.SHAPE).astype(np.float32)
every_kind = pytest.mark.parametrize("build", own.BUILDERS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.keras"


def reloaded(model, path, precision="float32"):
    models.save_network(model, path, own.SHAPE)
    return models.load_network(path, precision)


def edit_config(path, edit, name="config.json"):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    config = json.loads(members[name])
    edit(config)
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in (members | {name: json.dumps(config)}).items():
            archive.writestr(member, content)


@every_kind
def test_a_compiled_model_comes_back_with_its_outputs_names_and_frozen_parts(build, path):
    model = build()
    next(layer for layer in model.layers if layer.weights).trainable = False
    model.layers[-1].bias.trainable = False
    model.compile("adam", loss=lambda labels, logits: logits)
    optimizer = model.optimizer
    copy = reloaded(model, path)
    np.testing.assert_array_equal(copy(IMAGES), model(IMAGES))
    assert model.compiled and model.optimizer is optimizer and not copy.compiled
    before, after = models.named_weights(model), models.named_weights(copy)
    assert len(before) == len(model.weights)
    assert {n: w.trainable for n, w in after.items()} == {n: w.trainable for n, w in before.items()}
    assert list(models.named_weights(build())) == list(before)  # though Keras has counted on
    assert models.same_architecture(model, copy)


@every_kind
def test_mixed_precision_changes_only_the_loaded_copy(build, path):
    model = build()
    mixed = reloaded(model, path, "bfloat16")
    logits, expected = mixed(IMAGES), np.asarray(model(IMAGES))
    assert keras.backend.standardize_dtype(logits.dtype) == "float32"
    assert 0 < np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)
    assert keras.config.dtype_policy().name == "float32"
    assert {weight.dtype for weight in mixed.weights} == {"float32"}
    assert list(models.named_weights(mixed)) == list(models.named_weights(model))
    assert models.count_macs(mixed, 8) == models.count_macs(model, 8)
    assert models.same_architecture(mixed, build())


@pytest.mark.parametrize("build", [lambda: own.sequential(shape=None), lambda: own.Subclassed(3)])
def test_an_unbuilt_model_is_saved_as_a_built_copy(build, path):
    model = build()
    copy = reloaded(model, path)
    assert copy.built and not model.built and not model.weights
    np.testing.assert_array_equal(models.load_network(path)(IMAGES), copy(IMAGES))


def test_other_settings_and_connections_are_another_architecture():
    def wired(factor, skip):
        images = keras.Input(own.SHAPE)
        first = layers.Conv2D(3, 1)(images)
        return keras.Model(images, layers.ReLU()(first) * factor + (first if skip else images))

    assert models.same_architecture(wired(2, True), wired(2, True))
    assert not models.same_architecture(wired(2, True), wired(2, False))
    assert not models.same_architecture(wired(2, True), wired(3, True))
    assert not models.same_architecture(own.sequential(), own.sequential(momentum=0.5))


def test_keras_batch_norm_is_synchronized_and_still_saved_as_keras_own(path):
    model = own.sequential()
    models.save_network(model, path)
    edit_config(path, lambda c: c["config"]["layers"][3]["config"].update(synchronized=True))
    copy = models.load_network(path)
    x = np.random.default_rng(0).normal(2, 3, (4, 6, 6, 4)).astype(np.float32)
    norm, moments = copy.layers[2], []
    for half in x[:2], x[2:]:
        with synchronized(lambda local: moments.append(local) or local):
            norm(half, training=True)
    with synchronized(lambda _: sum(moments) / 2):
        result = norm(x[:2], training=True)
    expected = (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-3)
    np.testing.assert_allclose(result, expected[:2], atol=1e-4)
    copy.save(path)
    assert type(keras.saving.load_model(path).layers[2]) is layers.BatchNormalization


def test_a_process_without_the_class_is_told_its_name_and_the_fix(path, monkeypatch):
    models.save_network(own.subclassed(), path)
    monkeypatch.setattr(saving, "_saved_objects", {})
    with pytest.raises(UserError, match=r"class Subclassed.*register_keras_serializable"):
        models.load_network(path)
    with keras.saving.custom_object_scope({"Subclassed": own.Subclassed}):
        assert isinstance(models.load_network(path), own.Subclassed)


def test_each_file_keeps_its_own_class_when_one_is_redefined(tmp_path):
    for factor in 2, 3:

        class Times(keras.Layer):
            def call(self, x, factor=factor):
                return x * factor

        model = keras.Sequential([keras.Input(own.SHAPE), Times()])
        models.save_network(model, tmp_path / f"{factor}.keras")
    np.testing.assert_array_equal(models.load_network(tmp_path / "2.keras")(IMAGES), 2 * IMAGES)


def test_models_that_would_not_come_back_are_refused_before_anything_is_written(path):
    class Forgetful(keras.Layer):
        def __init__(self, factor=1, **kwargs):
            super().__init__(**kwargs)
            self.factor = factor

        def call(self, x):
            return x * self.factor

        def get_config(self):
            return super().get_config()

    class LosesItsRate(keras.Model):
        def __init__(self, rate=0.5):
            super().__init__()
            self.dropout = layers.Dropout(rate)

        def call(self, x, training=False):
            return self.dropout(x) if training else x

    for last, message in [
        (layers.Lambda(lambda x: x, name="mine"), "'mine' holds a Python lambda.*named function"),
        (Forgetful(2), "computes something else.*get_config"),
        (own.Scale(np.ones(4, np.float32)), "cannot save.*get_config"),
    ]:
        with pytest.raises(UserError, match=message):
            models.save_network(own.sequential(last), path, own.SHAPE)
    with pytest.raises(UserError, match="computes something else"):
        models.save_network(LosesItsRate(0.1), path, own.SHAPE)
    with pytest.raises(UserError, match="not a str"):
        models.save_network("resnet", path)
    assert not list(path.parent.iterdir())


class WithoutConfig(keras.Model):
    """Keras cannot save it, since it keeps none of its arguments."""

    def __init__(self, frozen, rate, forward):
        super().__init__()
        self.first, self.second = frozen, layers.Dropout(rate)
        self.head = layers.Dense(3, use_bias=False, kernel_initializer="identity")
        self.forward = forward

    def call(self, x, training=False):
        return self.forward(self, x, training)


def test_a_subclassed_model_without_a_config_is_saved_as_its_graph(path):
    def forward(net, x, training):
        return net.second(net.head(net.first(x / 2, training=False)), training=training)

    model = WithoutConfig(keras.Sequential([layers.Dropout(0.9)]), 0.25, forward)
    copy = reloaded(model, path)
    ones = np.ones((20, *own.SHAPE), np.float32)
    np.testing.assert_array_equal(copy(ones), ones / 2)
    assert np.mean(np.asarray(copy(ones, training=True)) > 0) == pytest.approx(0.75, abs=0.05)
    assert models.same_architecture(copy, reloaded(model, path))


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x, training: net.second(x) if training else net.head(x),
        lambda net, x, training: net.second(x, training=training and False),
        lambda net, x, training: keras.ops.matmul(net.head(x), 2 * net.head.kernel),
        lambda net, x, training: net.add_loss(keras.ops.mean(x)) or net.head(x),
    ],
)
def test_it_is_refused_if_its_graph_would_train_differently(forward, path):
    with pytest.raises(UserError, match="get_config"):
        models.save_network(WithoutConfig(None, 0.25, forward), path, own.SHAPE)


def entry(module, name, **config):
    return {"module": module, "class_name": name, "config": config, "registered_name": None}


def calling(module, name):
    function = {"module": module, "class_name": "function", "config": name}
    return entry("keras.layers", "Lambda", function=function)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (entry("keras.layers", "Lambda", function=entry(None, "__lambda__")), "Python lambda"),
        ({"class_name": "Lambda", "config": {"function": ["", None, None]}}, "Keras 2"),
        (entry("keras.layers", "TFSMLayer", filepath="saved"), "could run code"),
        (entry("keras.layers", "TorchModuleWrapper"), "could run code"),
        (entry("keras.layers", "StringLookup", vocabulary="words.txt"), "other files"),
        (entry("this", "Zen"), "class Zen"),
        (calling("this", "zen"), "function zen"),
        (calling("keras.config", "enable_unsafe_deserialization"), "function enable_unsafe"),
    ],
)
def test_a_file_cannot_run_code_even_if_keras_would_let_it(layer, message, path):
    own.sequential().save(path)
    edit_config(path, lambda config: config["config"]["layers"].append(layer))
    with serialization_lib.SafeModeScope(False), pytest.raises(UserError, match=message):
        models.load_network(path)
    assert "this" not in sys.modules


def test_damaged_and_other_files_are_refused(path):
    with pytest.raises(UserError, match="There is no file"):
        models.load_network(path)
    own.sequential().save(path)
    sound = path.read_bytes()
    zeroed = sound[:-9000] + bytes(4000) + sound[-5000:]
    for content in b"", b"\x89HDF\r\n", sound[: len(sound) // 2], zeroed:
        path.write_bytes(content)
        with pytest.raises(UserError, match="is damaged or no Keras 3 model"):
            models.load_network(path)


def test_an_adapted_normalization_and_list_arguments_survive(path):
    class Net(keras.Model):
        def __init__(self, widths):
            super().__init__()
            self.widths = widths
            self.normalize = layers.Normalization()
            self.dense = [layers.Dense(width) for width in widths]

        def call(self, x):
            return self.dense[1](self.dense[0](self.normalize(x)))

    net = Net([4, 3])
    net.normalize.adapt(IMAGES)
    model = keras.Sequential([keras.Input(own.SHAPE), net, layers.GlobalAveragePooling2D()])
    for copy in reloaded(model, path), models.add_context(model):
        np.testing.assert_array_equal(copy(IMAGES), model(IMAGES))


def test_narrow_pointwise_convolutions_never_reach_the_backend_with_a_stride(path):
    """There, oneDNN would corrupt the heap."""
    model = keras.Sequential([keras.Input(own.SHAPE), layers.Conv2D(4, 1, (2, 3))])
    copy = reloaded(model, path)
    np.testing.assert_allclose(copy(IMAGES), model(IMAGES), rtol=1e-5, atol=1e-4)
    for network in copy, models.resnet(18, 3, width=2, nlconv_stem=True):
        graph = tf.function(network).get_concrete_function(IMAGES).graph
        convolutions = [op for op in graph.get_operations() if op.type == "Conv2D"]
        pointwise = [op for op in convolutions if op.inputs[1].shape[0] == 1]
        assert {tuple(op.get_attr("strides")) for op in pointwise} == {(1, 1, 1, 1)}


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_nor_do_transposed_ones(padding, path):
    layer = layers.Conv2DTranspose(2, 1, (2, 3), padding, activation="relu")
    model = keras.Sequential([keras.Input(own.SHAPE), layer])
    layer.bias.assign([1, 2])
    copy = reloaded(model, path)
    expected = np.zeros((4, 16, 24, 2))
    expected[:, ::2, ::3] = IMAGES @ layer.kernel.numpy()[0, 0].T
    np.testing.assert_allclose(
        copy(IMAGES), np.maximum(expected + layer.bias.numpy(), 0), atol=1e-3
    )
    graph = tf.function(copy).get_concrete_function(IMAGES).graph
    [op] = [op for op in graph.get_operations() if op.type == "Conv2DBackpropInput"]
    assert op.inputs[1].shape[:2] == (2, 3)


def test_a_backbone_in_inference_mode_leaves_the_layers_after_it_in_training_mode(path):
    class Transfer(keras.Model):
        def __init__(self):
            super().__init__()
            self.backbone = keras.Sequential([layers.Dropout(0.9)])
            self.dropout = layers.Dropout(0.5)

        def call(self, x):
            return self.dropout(self.backbone(x, training=False))

    copy = reloaded(Transfer(), path)
    ones = np.ones((20, *own.SHAPE), np.float32)
    assert np.mean(np.asarray(copy(ones, training=True)) > 0) == pytest.approx(0.5, abs=0.05)
    np.testing.assert_array_equal(copy(ones, training=False), ones)


def test_a_file_of_an_earlier_keras_still_trains_with_dropout(path):
    x = keras.Input((1000,))
    keras.Model(x, layers.Dropout(0.5)(x, training=False)).save(path)  # as Keras 3.12 records it
    edit_config(path, lambda metadata: metadata.update(keras_version="3.12.0"), "metadata.json")
    kept = np.asarray(models.load_network(path)(np.ones((4, 1000)), training=True)) > 0
    assert kept.mean() == pytest.approx(0.5, abs=0.05)
