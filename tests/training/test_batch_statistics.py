"""The statistics that are scored, against NumPy's over the whole training set."""

import keras
import numpy as np
import pytest
from keras import layers

import nlnet
from nlnet.layers import BatchNorm
from tests.training import small


@pytest.mark.parametrize("more", [{}, {"average_decay": 0.9, "accumulate": 2}])
def test_they_fit_the_scored_weights(tmp_path, more):
    photos = small.write_photos(tmp_path / "photos", 8)
    images = keras.Input((None, None, 3))
    x = layers.Conv2D(4, 1, name="conv")(images)
    shared = layers.BatchNormalization(name="shared")
    fixed = keras.Sequential(
        [keras.Input((None, None, 4)), layers.BatchNormalization()], name="fixed"
    )
    branches = [
        BatchNorm(name="ours")(x),
        layers.BatchNormalization(name="stock")(x),
        layers.BatchNormalization(name="frozen", trainable=False)(x) / 255,
        shared(x) + shared(x + 10),
    ]
    joined = fixed(layers.Add()(branches), training=False)
    logits = layers.Dense(2)(layers.GlobalAveragePooling2D()(joined))
    settings = small.settings(photos, steps=6, **more) | {"data.val_fraction": 0}
    nlnet.train("classify", tmp_path / "run", settings, keras.Model(images, logits))

    model = nlnet.load(tmp_path / "run").model
    examples = nlnet.data.read_catalog(nlnet.config.load("classify", settings)).splits["train"]
    kernel, bias = model.get_layer("conv").get_weights()
    features = np.stack([examples.image(n) for n in range(16)]).reshape(-1, 3) @ kernel[0, 0] + bias
    for name, shift in {"ours": 0, "stock": 0, "shared": 5}.items():
        mean, variance = model.get_layer(name).get_weights()[2:]
        np.testing.assert_allclose(mean, features.mean(0) + shift, atol=1e-2)
        np.testing.assert_allclose(variance, features.var(0), rtol=1e-2)
    for name in ("frozen", "fixed"):
        np.testing.assert_equal(model.get_layer(name).get_weights()[2:], [np.zeros(4), np.ones(4)])
