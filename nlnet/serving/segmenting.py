"""`predict` for segmentation: a mask and an overlay of each input."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from nlnet.data.decoding.images import read_image
from nlnet.data.decoding.volumes import read_volume
from nlnet.serving.inputs import VOLUME, Input
from nlnet.serving.mask_files import MaskFiles, distinct_stems, for_overlay, georeferencing
from nlnet.serving.network import THREADS, Network
from nlnet.serving.windows import segment_by_windows
from nlnet.support.threads import read_ahead
from nlnet.tasks.upsampling import classes_at

Job = tuple[str, MaskFiles]
Decoded = tuple[MaskFiles, tuple[int, ...], np.ndarray]  # with the image's size and the backdrop


@dataclasses.dataclass(frozen=True)
class Segmenter:
    network: Network
    tile: int  # 0 if the network sees images whole
    advance: Callable[[float], None]  # counts inputs

    def write_masks(self, inputs: list[Input], folder: Path) -> None:
        pictures: list[Job] = []
        volumes: list[Job] = []
        for file, stem in zip(inputs, distinct_stems([file.name for file in inputs]), strict=True):
            geo_tags = georeferencing(file.path) if file.format == "TIFF" else []
            jobs = volumes if file.format == VOLUME else pictures
            jobs.append((file.path, MaskFiles(folder, stem, geo_tags)))
        if self.tile:
            for job in pictures:
                self._sheet(*job)
        else:
            self._whole_pictures(pictures)
        for job in volumes:
            self._volume(*job)

    def _whole_pictures(self, jobs: list[Job]) -> None:
        def decode(job: Job) -> tuple[Decoded, np.ndarray]:
            path, files = job
            image = read_image(path, self.network.channels)
            return (files, image.shape[:2], for_overlay(image)), self.network.view(image)

        def write(result: tuple[Decoded, np.ndarray]) -> None:
            (files, size, backdrop), logits = result
            files.write_picture(classes_at(logits, size), backdrop)

        for _ in read_ahead(
            write, self.network.run(decode, jobs), self.network.batch_size, THREADS
        ):
            self.advance(1)

    def _sheet(self, path: str, files: MaskFiles) -> None:
        image = read_image(path, self.network.channels)
        mask = segment_by_windows(self.network, image, self.tile, self.advance)
        files.write_picture(mask, for_overlay(image))

    def _volume(self, path: str, files: MaskFiles) -> None:
        grey, volume = read_volume(path)
        slices = np.broadcast_to(grey, (*grey.shape[:3], self.network.channels))
        masks = np.empty(grey.shape[:3], np.uint8)

        def advance(share: float) -> None:
            self.advance(share / len(slices))

        if self.tile:
            for index, image in enumerate(slices):
                masks[index] = segment_by_windows(self.network, image, self.tile, advance)
        else:
            indices = range(len(slices))
            for index, logits in self.network.run(
                lambda index: (index, self.network.view(slices[index])), indices
            ):
                masks[index] = classes_at(logits, masks.shape[1:])
                advance(1)
        files.write_volume(masks, grey, volume)
