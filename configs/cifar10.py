"""ResNet-18 on 32×32 images: data.path, or else CIFAR-10 from TensorFlow Datasets."""

from nlnet.config import Config, defaults, set_optimizer


def get_config() -> Config:
    config = defaults("classification")

    config.model.name = "resnet18"
    config.model.width = 64
    config.model.stem = "small"
    config.model.nlconv = True
    config.model.nlpool = True

    config.data.tfds_name = "cifar10"
    config.data.val_fraction = 0.1
    config.data.image_size = 32
    config.data.crop = "padded"
    config.data.crop_padding = 4
    config.data.flip = True
    config.data.eval_crop = 1.0

    config.train.batch_size = 128
    config.train.epochs = 24
    set_optimizer(config, "sgd", learning_rate=0.2, reference_batch_size=128, weight_decay=5e-4)
    config.train.nesterov = True
    config.train.warmup_epochs = 1
    config.train.schedule = "cosine"
    return config
