"""One label an image."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nlnet.data.preprocess import Size
from nlnet.support.tables import write_csv
from nlnet.tasks.answers import base
from nlnet.tasks.answers.base import Advance, Answers, InputFile, InputFiles, Load, Network

_COLUMNS = ("class", "class_id", "probability")


class LabelAnswers(Answers):
    def predict(
        self, network: Network, load: Load, items: Sequence[Any], top_k: int, tta: bool
    ) -> dict[str, Any]:
        logits = np.empty((len(self.class_names), len(items)), np.float32)
        for index, (_, views) in enumerate(network.run(load, items, tta)):
            logits[:, index] = base.average(views)
        probabilities = np.ascontiguousarray(base.softmax(logits).T)
        result = {"classes": logits.argmax(axis=0), "probabilities": probabilities}
        if top_k > 1:
            result["top_classes"] = best = base.ranking(logits, top_k).T
            result["top_probabilities"] = np.take_along_axis(probabilities, best, axis=-1)
        return result

    def write(
        self,
        network: Network,
        inputs: InputFiles,
        folder: Path,
        top_k: int,
        tta: bool,
        advance: Advance,
    ) -> None:
        """Writes `predictions.csv`, and the same rows with exact names as `predictions.jsonl`."""
        header = ["file", *_COLUMNS]
        for rank in range(2, min(top_k, len(self.class_names)) + 1):
            header += [f"{column}_{rank}" for column in _COLUMNS]

        def load(file: InputFile) -> tuple[str, np.ndarray] | None:
            image = inputs.read(file, network.pixels.read)
            return None if image is None else (file.name, image)

        def rows() -> Iterator[list[object]]:
            for name, views in network.run(load, inputs.files, tta):
                logits, row = base.average(views), [name]
                probabilities = base.softmax(logits)
                for best in base.ranking(logits, top_k).tolist():
                    row += [self.class_names[best], best, float(probabilities[best])]
                lines.write(json.dumps(dict(zip(header, row, strict=True))) + "\n")
                yield row
                advance(1)

        with (folder / "predictions.jsonl").open("w") as lines:
            write_csv(folder / "predictions.csv", header, rows())

    @property
    def fixed_size(self) -> Size:
        """The size whose centre crop needs no resize."""
        height, width = self.preprocess.size
        share = self.preprocess.center_crop or 1
        return round(height / share), round(width / share)
