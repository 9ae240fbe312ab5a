"""A trained run's model, ready to label images."""

from typing import Any

import keras
import numpy as np
from etils import epath

from nlnet.config import Config, task_info
from nlnet.data.decoding.images import read_image
from nlnet.runs import Run
from nlnet.serving.network import Network
from nlnet.serving.predict import predict
from nlnet.tasks.upsampling import upsample
from nlnet.training.restore import restore_model


class Predictor:
    def __init__(
        self,
        run: Run,
        checkpoint: str = "latest",
        runtime: Config | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.model = restore_model(run, checkpoint)
        self.class_names = list(run.metadata.class_names)
        self._run, self._options = run, (checkpoint, batch_size)
        self._network = Network(self.model, run.config, batch_size)

    def predict(self, images: Any, top_k: int = 1, tta: bool = False) -> dict[str, Any]:
        def prepare(image: Any) -> tuple[tuple[int, ...], np.ndarray]:
            if not isinstance(image, np.ndarray):
                image = read_image(image, self._network.channels)
            return image.shape[:2], self._network.view(image)

        masks = task_info(self._run.config).target == "mask"
        probabilities = [
            np.asarray(keras.ops.softmax(upsample(logits, size) if masks else logits))
            for size, logits in self._network.run(prepare, images)
        ]
        return {"classes": [p.argmax(-1) for p in probabilities], "probabilities": probabilities}

    def predict_files(
        self,
        source: epath.PathLike,
        out: epath.PathLike,
        *,
        top_k: int = 1,
        tta: bool = False,
        skip_bad: bool = False,
    ) -> None:
        predict(self._run.path, source, out, *self._options)
