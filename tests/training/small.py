"""Small folders of images, and a small network of a user's own that trains on them in a second."""

import keras
import numpy as np
from keras import layers
from PIL import Image

COLOURS = {"blue": (60, 60, 160), "red": (160, 60, 60)}


def write_photos(folder, count=20, seed=0, suffix="png"):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = np.add(colour, rng.integers(-40, 40, 3) + rng.integers(-20, 20, (12, 12, 3)))
            Image.fromarray(pixels.astype(np.uint8)).save(
                folder / name / f"{seed}_{index}.{suffix}"
            )
    return folder


def settings(photos, **more):
    """For the classify config. Each epoch sees every training image, without augmentation."""
    return {
        "data": {"path": photos, "image_size": 12, "crop": "none", "eval_crop": 1, "flip": False},
        "train": {"batch_size": 4, "steps": 10, "schedule": "constant", "learning_rate": 0.02}
        | {"log_steps": 1}
        | more,
    }


def network(outputs=2, dropout=0.3, activation=None):
    def conv(filters, seed, **options):
        start = keras.initializers.HeNormal(seed)
        return layers.Conv2D(filters, 3, padding="same", kernel_initializer=start, **options)

    images = keras.Input((None, None, 3))
    x = conv(4, 0, kernel_regularizer="l2")(layers.Rescaling(1 / 255)(images))
    x = layers.ReLU()(layers.BatchNormalization()(x))
    shared = conv(4, 1, activation="tanh")
    x = layers.Dropout(dropout)(layers.GlobalAveragePooling2D()(shared(shared(x))))
    head = layers.Dense(outputs, activation, kernel_initializer=keras.initializers.HeNormal(2))
    return keras.Model(images, head(x))
