"""Your own images/ and masks/, trained with the recipe of the translated skips paper.

Set data.path. The other segmentation configs take the recipe from here.

Variants: tsc_net, unet, unet_dilation2, unet_dilation3, bnet.
"""

import nlnet.config


def get_config(variant: str = "tsc_net") -> nlnet.config.Config:
    config = nlnet.config.defaults("segmentation")
    config.model.name = variant

    config.data.image_size = 256
    config.data.flip = None  # On, unlike in the paper. Set False if a class means left or right.
    config.data.cache_gb = 1.0

    config.train.batch_size = 4
    config.train.epochs = 100
    nlnet.config.set_optimizer(config, "adadelta", learning_rate=1.0)
    config.train.schedule = "constant"
    config.train.momentum = 0.9  # Adadelta's rho
    config.train.dice_weight = 0.5
    config.train.average_decay = 0.99  # Not in the paper. Without it, scores jump between epochs.
    return config
