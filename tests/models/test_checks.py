import keras
import numpy as np
import pytest
from keras import layers

from nlnet import models
from nlnet.errors import UserError
from tests.models import own


@pytest.mark.parametrize("build", own.BUILDERS)
def test_a_model_that_fits_is_left_as_it_was_and_others_get_both_shapes(build):
    model = build()
    before = [variable.numpy() for variable in model.variables]
    models.check_network(model, own.SHAPE, (3,))
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    with pytest.raises(UserError, match=r"gives \(3,\).*\(8, 8, 5\)"):
        models.check_network(model, own.SHAPE, (8, 8, 5))
    with pytest.raises(UserError, match=r"(?s)(?=.*, 3\))(?=.*\(8, 8, 1\))"):
        models.check_network(model, (8, 8, 1), (3,))


def test_an_unbuilt_model_is_built():
    model = own.Subclassed(3)
    models.check_network(model, own.SHAPE, (3,))
    assert len(model.get_weights()) == 6


@pytest.mark.parametrize("bias", ["zeros", keras.initializers.Constant(1 / 3)])
def test_logits_that_only_look_like_probabilities_pass(bias):
    head = layers.Dense(3, kernel_initializer="zeros", bias_initializer=bias)
    model = own.sequential(head)
    models.check_network(model, own.SHAPE, (3,))
    assert not head.kernel.numpy().any()


@pytest.mark.parametrize(
    ("end", "found"),
    [
        (layers.Conv2D(3, 1, activation="softmax"), "softmax"),
        (keras.ops.softmax, "softmax"),
        (keras.Sequential([layers.Softmax(), layers.Resizing(8, 8, "bicubic")]), "softmax"),
        (layers.Softmax(axis=1), "sigmoid or softmax"),
        (layers.Activation("sigmoid"), "sigmoid"),
    ],
)
def test_probabilities_are_refused(end, found):
    images = keras.Input(own.SHAPE)
    model = keras.Model(images, end(layers.Conv2D(3, 1)(images / 255)))
    with pytest.raises(UserError, match=f"ends in a {found}"):
        models.check_network(model, own.SHAPE, (8, 8, 3))


def test_several_inputs_or_outputs_are_refused():
    first, second = keras.Input(own.SHAPE), keras.Input(own.SHAPE)
    with pytest.raises(UserError, match="2 inputs"):
        models.check_network(keras.Model([first, second], first + second), own.SHAPE, own.SHAPE)
    with pytest.raises(UserError, match="2 outputs"):
        models.check_network(keras.Model(first, [first + 1, first + 2]), own.SHAPE, own.SHAPE)


@pytest.mark.parametrize("kind", ["RandomFlip", "RandomRotation", "MixUp"])
def test_augmentation_that_leaves_the_labels_behind_is_refused(kind):
    layer = layers.RandomRotation(0.1) if kind == "RandomRotation" else getattr(layers, kind)()
    model = keras.Sequential([keras.Input(own.SHAPE), layer, layers.Conv2D(3, 1)])
    with pytest.raises(UserError, match=f"{kind} layer would change the images"):
        models.check_network(model, own.SHAPE, (8, 8, 3))


def test_a_classifier_may_flip_but_must_seed_its_own_noise():
    class Noise(keras.Layer):
        def call(self, x, training=False):
            return x + keras.random.normal(x.shape) if training else x

    flipping = keras.Sequential([keras.Input(own.SHAPE), layers.RandomFlip(), own.sequential()])
    models.check_network(flipping, own.SHAPE, (3,))
    with pytest.raises(UserError, match="SeedGenerator"):
        models.check_network(own.sequential(layers.Dense(3), Noise()), own.SHAPE, (3,))
