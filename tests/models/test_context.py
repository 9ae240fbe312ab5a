import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from nlnet import models
from nlnet.errors import UserError
from nlnet.layers import GlobalNLPool, LocalStatistic
from nlnet.ops import portable
from tests.models import own
from tests.models.weights import pixels, randomize

IMAGES = pixels(4, *own.SHAPE).astype(np.float32)


@pytest.fixture(autouse=True)
def without_compiling():
    with portable():
        yield


def added(model, grown):
    """The new weights, by the name of their layer."""
    old = {layer.name for layer in models.all_layers(model)}
    new = (layer for layer in models.all_layers(grown) if layer.name not in old)
    return {layer.name: layer.weights[0] for layer in new if layer.weights}


def count(model, kind):
    return sum(isinstance(layer, kind) for layer in models.all_layers(model))


def local_std(images, row, column):
    window = images[:, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
    return np.sqrt(window.var(axis=(1, 2)) + 1e-6)


def varied():
    """A frozen backbone, squeeze-and-excitation in a nested model, and fused activations."""
    backbone = keras.Sequential(
        [
            keras.Input(own.SHAPE),
            layers.Rescaling(1 / 100),
            layers.Conv2D(4, 3, activation="tanh", activity_regularizer="l2", name="first"),
            layers.BatchNormalization(),
        ],
        name="backbone",
    )
    backbone.trainable = False
    excite = keras.Sequential(
        [layers.GlobalAveragePooling2D(keepdims=True, name="squeeze"), layers.Conv2D(4, 1)]
    )
    images = keras.Input(own.SHAPE)
    x = layers.Lambda(own.halve)(backbone(images))
    x = layers.Conv2D(4, 1, name="pointwise")(x * excite(x))
    x = layers.SeparableConv2D(4, 3, activation=layers.LeakyReLU(), name="separable")(x)
    x = layers.GlobalAveragePooling2D(keepdims=True, name="pool")(layers.BatchNormalization()(x))
    x = layers.Conv2D(3, 1, activation="elu", name="head")(layers.Dropout(0.3)(x))
    return keras.Model(images, layers.Flatten()(x))


@pytest.mark.parametrize("build", [own.sequential, own.functional, varied])
def test_the_copy_computes_the_same_learns_and_is_saved(build, tmp_path):
    model = randomize(build())
    grown = models.add_context(model)
    assert not set(map(id, model.variables)) & set(map(id, grown.variables))
    for training in False, True:
        np.testing.assert_array_equal(*(m(IMAGES, training=training) for m in (grown, model)))
        assert sum(grown.losses) == sum(model.losses)

    new = list(added(model, grown).values())
    assert len(grown.trainable_weights) == len(model.trainable_weights) + len(new)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(grown(IMAGES) ** 2)
    for weight, gradient in zip(new, tape.gradient(loss, new), strict=True):
        assert np.any(gradient)
        weight.assign_sub(0.1 * np.sign(gradient))
    assert not np.allclose(grown(IMAGES), model(IMAGES), atol=1e-3)

    models.save_network(grown, tmp_path / "grown.keras")
    again = models.add_context(models.load_network(tmp_path / "grown.keras"))
    assert len(again.weights) == len(grown.weights)
    assert len(again.trainable_weights) == len(grown.trainable_weights)
    np.testing.assert_array_equal(again(IMAGES), grown(IMAGES))


def test_the_default_and_chosen_places():
    model = varied()

    def places(*choice):
        return set(added(model, models.add_context(model, *choice)))

    assert places() == {"first_nlconv", "separable_nlconv", "head_nlpool"}
    assert places(["first", "pointwise"]) == {"first_nlconv", "pointwise_nlconv"}
    assert places("pool") == places(lambda layer: layer.name == "pool") == {"head_nlpool"}
    grown = models.add_context(model, ["first"], statistic="l1", window=3)
    nlconv = grown.get_layer("backbone").get_layer("first_nlconv")
    assert (nlconv.statistic, nlconv.window) == ("l1", 3)


@pytest.mark.parametrize(
    ("padding", "conv", "first_centre"),
    [
        (0, layers.Conv2D(2, 3, 2, "same"), (0, 0)),
        (0, layers.Conv2D(2, 3), (1, 1)),
        (0, layers.Conv2D(2, (3, 1), dilation_rate=2), (2, 0)),
        (0, layers.Conv2D(2, 4, (4, 2)), (1, 1)),
        (0, layers.Conv2D(2, 3, 2, groups=2), (1, 1)),
        (1, layers.Conv2D(2, 3, 2), (0, 0)),
        (((0, 1), (0, 1)), layers.DepthwiseConv2D(3, 2), (1, 1)),
    ],
)
def test_nlconv_measures_the_unpadded_map_at_each_windows_centre(padding, conv, first_centre):
    model = keras.Sequential([keras.Input((None, None, 2)), layers.ZeroPadding2D(padding), conv])
    grown = models.add_context(model, window=3)
    (kernel,) = added(model, grown).values()
    kernel.assign(np.eye(2)[None, None] if kernel.shape[2:] == (2, 2) else np.ones(kernel.shape))
    images = pixels(1, 9, 12, 2).astype(np.float32) / 255
    context = np.asarray(grown(images) - model(images))
    for index in np.ndindex(context.shape[1:3]):
        centre = np.add(first_centre, np.multiply(index, conv.strides))
        np.testing.assert_allclose(context[:, *index], local_std(images, *centre), atol=1e-4)


def test_context_is_added_before_a_fused_activation():
    conv = layers.Conv2D(3, 3, padding="same", activation="relu")
    model = keras.Sequential([keras.Input(own.SHAPE), conv])
    grown = models.add_context(model)
    (kernel,) = added(model, grown).values()
    kernel.assign(np.full(kernel.shape, -100))
    assert np.any(model(IMAGES)) and not np.any(grown(IMAGES))


def test_without_a_head_nlpool_is_added_to_the_pooled_features():
    images = keras.Input(own.SHAPE)
    model = keras.Model(images, keras.ops.mean(images, (1, 2)))
    grown = models.add_context(model)
    grown.set_weights([np.eye(3)])
    np.testing.assert_allclose(grown(IMAGES), IMAGES.mean((1, 2)) + IMAGES.std((1, 2)), rtol=1e-5)


def test_nlnets_own_context_is_not_doubled():
    model = models.resnet(18, 3, True, True, width=2, nlconv_convs="all", nlconv_stem=True)
    grown = models.add_context(model)
    assert models.named_weights(grown).keys() == models.named_weights(model).keys()
    assert grown.pyramid_outputs["P5"] is grown.get_layer("stage4_block2_end").output


def test_a_frozen_model_keeps_only_its_new_weights_trainable():
    model = own.sequential()
    model.trainable = False
    grown = models.add_context(model)
    assert [tuple(weight.shape) for weight in grown.trainable_weights] == [(1, 1, 3, 4), (4, 3)]


def test_a_python_lambda_is_kept():
    model = own.sequential(layers.Lambda(lambda x: keras.ops.tanh(x)))
    np.testing.assert_array_equal(models.add_context(model)(IMAGES), model(IMAGES))


def test_mistakes_are_refused():
    first = keras.Sequential(
        [keras.Input((3, 8, 8)), layers.Conv2D(2, 3, 1, "same", "channels_first")]
    )
    for model, options, message in [
        (varied(), {"layers": ["frist"]}, "named 'frist'.*such as first"),
        (varied(), {"layers": ["head"]}, "larger than 1×1"),
        (own.sequential(), {"layers": lambda layer: False}, "nothing to add"),
        (own.sequential(), {"window": 4}, "window must be"),
        (own.sequential(shape=None), {}, "not built"),
        (own.subclassed(), {}, "not a Subclassed"),
        (first, {}, "channels_first"),
    ]:
        with pytest.raises(UserError, match=message):
            models.add_context(model, **options)


@pytest.mark.parametrize(
    ("name", "nlconvs"), [("ResNet50", 17), ("MobileNetV3Small", 12), ("EfficientNetB0", 17)]
)
def test_keras_applications(name, nlconvs):
    options = {"weights": None, "classes": 5, "classifier_activation": None}
    model = getattr(keras.applications, name)(input_shape=(64, 64, 3), **options)
    images = pixels(2, 64, 64, 3).astype(np.float32)
    # With their first moving statistics, these networks give every image the same logits.
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    grown = models.add_context(model)
    expected = np.asarray(model(images))
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_array_equal(grown(images), expected)
    assert (count(grown, LocalStatistic), count(grown, GlobalNLPool)) == (nlconvs, 1)
