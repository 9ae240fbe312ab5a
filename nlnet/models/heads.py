"""The classification head: global pools, each with a dense layer."""

import keras

from nlnet.config import Config
from nlnet.layers import GlobalNLPool, ScaledNormal, UpperHalfPool
from nlnet.ops.types import Tensor

HEAD = "head"


def classification_head(x: Tensor, settings: Config, num_classes: int) -> Tensor:
    """Takes a feature map to float32 logits."""
    pools = {HEAD: keras.layers.GlobalAveragePooling2D(dtype="float32")}
    if settings.nlpool:
        pools[f"{HEAD}_nlpool"] = GlobalNLPool(settings.nlpool_statistic, dtype="float32")
    if settings.linear_pools:  # with the global mean, this is as good as a pool over each half
        pools[f"{HEAD}_upper_half"] = UpperHalfPool(dtype="float32")
    logits = [
        keras.layers.Dense(
            num_classes,
            use_bias=name == HEAD,
            kernel_initializer=ScaledNormal(0.01),
            dtype="float32",
            name=name,
        )(pool(x))
        for name, pool in pools.items()
    ]
    return keras.layers.Add(dtype="float32")(logits) if len(logits) > 1 else logits[0]
