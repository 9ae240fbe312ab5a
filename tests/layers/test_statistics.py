from unittest import mock

import keras
import numpy as np
import pytest

from nlnet.config.fields import MAX_WINDOW
from nlnet.errors import UserError
from nlnet.layers import GlobalNLPool, LocalStatistic, NLConv
from nlnet.ops import portable
from tests.ops import reference
from tests.ops.backend import as_float64, jax_only, tensorflow_only
from tests.ops.checks import normal

IMAGES = normal((4, 5, 6, 2))


def network(size=(None, None), **options):
    images = keras.Input((*size, 2))
    x = keras.layers.Conv2D(2, 1)(images)
    x = NLConv(3, window=3, strides=2, **options)(x)
    return keras.Model(images, GlobalNLPool("l1")(x))


def test_nlconv_mixes_the_strided_statistic_without_a_bias():
    layer = NLConv(3, 3, 2, "variance", "sliding")
    result = layer(IMAGES)
    (kernel,) = layer.get_weights()
    statistic = reference.local(as_float64(IMAGES), "variance", 3, "sliding")
    np.testing.assert_allclose(result, statistic[:, ::2, ::2] @ kernel[0, 0], atol=1e-5)
    assert layer(keras.Input((5, None, 2))).shape == (None, 3, None, 3)


@tensorflow_only
def test_the_gradient_under_an_eager_tape():
    import tensorflow as tf

    x, grad = tf.constant(IMAGES), IMAGES[::-1]
    with tf.GradientTape() as tape:
        tape.watch(x)
        result = LocalStatistic()(x)
    expected = reference.gradient(reference.local, as_float64(IMAGES), as_float64(grad))
    np.testing.assert_allclose(tape.gradient(result, x, tf.constant(grad)), expected, atol=1e-5)


def test_integer_pixels_and_mixed_precision():
    pixels = (IMAGES * 40 + 128).astype(np.uint8)
    result = LocalStatistic(window=3, dtype="mixed_bfloat16")(pixels)
    assert result.dtype == "bfloat16"
    expected = reference.local(as_float64(pixels), window=3)
    np.testing.assert_allclose(as_float64(result), expected, rtol=1e-2)


@pytest.mark.parametrize("jit_compile", [pytest.param(False, marks=tensorflow_only), True])
def test_a_users_own_fit_learns(jit_compile):
    keras.utils.set_random_seed(0)
    model = network()
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile)
    before = model.get_weights()[0]
    losses = model.fit(IMAGES, np.ones((4, 3)), epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert not np.allclose(model.get_weights()[0], before)


def test_settings_and_weights_survive_saving(tmp_path):
    model = network(statistic="l1", mean="sliding", kernel_regularizer="l2")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(IMAGES), model(IMAGES))
    assert len(loaded.losses) == 1
    assert LocalStatistic.from_config(LocalStatistic(strides=3).get_config()).strides == 3


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (LocalStatistic, {"window": 4}),
        (LocalStatistic, {"window": -1}),
        (LocalStatistic, {"window": MAX_WINDOW + 2}),
        (LocalStatistic, {"window": (3, 3)}),
        (LocalStatistic, {"strides": 0}),
        (LocalStatistic, {"mean": "centred"}),
        (LocalStatistic, {"statistic": "max"}),
        (GlobalNLPool, {"statistic": "max"}),
        (NLConv, {"filters": 2.5}),
    ],
)
def test_a_bad_argument_is_named(layer, options):
    with pytest.raises(UserError, match=f"{next(iter(options))} must be"):
        layer(**options)


@tensorflow_only
@pytest.mark.parametrize("options", [{}, {"statistic": "l1"}, {"mean": "sliding"}])
def test_the_portable_form_converts_to_litert_builtins(options):
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    layer = LocalStatistic(window=3, strides=2, **options)
    with portable():
        traced = tf.function(layer, autograph=False).get_concrete_function(tf.constant(IMAGES))
    converted = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module()).convert()
    (result,) = Interpreter(model_content=converted).get_signature_runner()(args_0=IMAGES).values()
    expected = reference.local(as_float64(IMAGES), window=3, strides=2, **options)
    np.testing.assert_allclose(result, expected, atol=1e-5)


@tensorflow_only
def test_compiles_by_itself_except_on_a_tpu():
    import tensorflow as tf

    def compiles():
        function = tf.function(LocalStatistic(), autograph=False)
        graph = function.get_concrete_function(tf.TensorSpec(IMAGES.shape)).graph
        return "_XlaMustCompile" in str(graph.as_graph_def())

    assert compiles()
    tpu = mock.Mock(tf.distribute.TPUStrategy)
    with mock.patch.object(tf.distribute, "get_strategy", return_value=tpu):
        assert not compiles()


@jax_only
@pytest.mark.parametrize("statistic", ["std", "l1"])
@pytest.mark.parametrize("mode", ["shard_map", "explicit"])
def test_sharded_batches(statistic, mode):
    import jax

    layer, spec = LocalStatistic(statistic, 3, strides=2), jax.P("batch")
    slope = jax.grad(lambda x: layer(x).sum())
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("batch",))):
        function = jax.shard_map(slope, out_specs=spec) if mode == "shard_map" else slope
        result = jax.jit(function)(jax.device_put(IMAGES, spec))
    expected = reference.gradient(
        lambda x: reference.local(x, statistic, 3, strides=2), IMAGES, np.ones((4, 3, 3, 2))
    )
    np.testing.assert_allclose(result, expected, atol=1e-5)
