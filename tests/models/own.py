"""Networks as users write them. None of the classes is registered with Keras."""

import keras
from keras import layers

SHAPE = (8, 8, 3)


class Scale(keras.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return x * self.gain * self.factor


class Subclassed(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.classes = classes
        self.stem = layers.Conv2D(4, 3, padding="same")
        self.twice = layers.Conv2D(4, 3, strides=2, padding="same")
        self.dropout = layers.Dropout(0.5)
        self.head = layers.Dense(classes)

    def call(self, x):
        x = self.twice(self.twice(self.stem(x / 255)))
        return self.head(self.dropout(keras.ops.mean(x, (1, 2))))


def halve(x):
    return x / 2


def sequential(*last, shape=SHAPE, **norm):
    first = [keras.Input(shape)] if shape else []
    body = [layers.Rescaling(1 / 255), layers.Conv2D(4, 3), layers.BatchNormalization(**norm)]
    head = [layers.GlobalAveragePooling2D(), layers.Dropout(0.5), *(last or [layers.Dense(3)])]
    return keras.Sequential(first + body + head)


def functional():
    """With a shared layer, and two nested models whose layers have the same paths."""

    def branch():
        x = keras.Input((None, None, 4))
        return keras.Model(x, layers.Conv2D(4, 3, padding="same", name="conv")(x))

    images = keras.Input((None, None, 3))
    x = layers.Conv2D(4, 1, activation=halve)(layers.Lambda(halve)(images / 100))
    shared = layers.DepthwiseConv2D(3, padding="same")
    x = Scale(2.0)(shared(branch()(shared(branch()(x)))) + x)
    return keras.Model(images, layers.Dense(3)(layers.GlobalAveragePooling2D()(x)))


def subclassed():
    model = Subclassed(3)
    model(keras.ops.zeros((1, *SHAPE)))
    return model


BUILDERS = [sequential, functional, subclassed]
