"""Slides of any size and magnification, put together from a few tiles."""

import cv2
import imagecodecs
import numpy as np
import tifffile

from histoslam.config.schema import Tiling
from histoslam.datasets.simulation import example_tissue
from histoslam.preprocessing.batch import sample_tiles
from histoslam.preprocessing.qc import ACCEPTED, judge
from histoslam.preprocessing.tiling import TilingJob
from histoslam.wsi.discovery import SlideFiles

MPP = 0.5  # for slides whose header has none
# The TIFF compression, its encoder and the encoder's options: about 10 kB a block either way.
CODECS = {
    "JPEG": ("jpeg", imagecodecs.jpeg8_encode, {"level": 75}),
    "JPEG 2000": ("aperio_jp2000_rgb", imagecodecs.jpeg2k_encode, {"level": 36, "codecformat": "j2k"}),
}


def make_job(path, **tiling):
    return TilingJob(
        SlideFiles(path.parent, path.name, (path.name,)), "", Tiling(**tiling), 0, fallback_mpp=MPP
    )


def load_tissue_tiles(slides):
    """Return accepted tiles of `slides` or, without any, simulated ones."""
    tiles = [
        tile
        for path in slides
        for tile in sample_tiles([make_job(path)], 60)[1]
        if judge(tile, Tiling()) == ACCEPTED
    ]
    return tiles or [example_tissue(seed=seed) for seed in range(16)]


def write_mosaic(path, tiles, rows, columns, mpp, codec="JPEG"):
    """Write a pyramid of `rows` × `columns` tiles with a white margin. Each tile is encoded once."""
    size_px, images = round(256 / mpp), [np.full((512, 512, 3), 244, np.uint8), *tiles]
    layout = np.pad(np.random.default_rng(0).integers(1, len(images), (rows, columns)), 2)
    scaled = [cv2.resize(tile, (size_px, size_px), interpolation=cv2.INTER_CUBIC) for tile in images]
    block_count, (compression, encode, quality) = size_px // 256, CODECS[codec]
    jpegs = [
        [
            [encode(block, **quality) for block in np.hsplit(band, block_count)]
            for band in np.vsplit(tile, block_count)
        ]
        for tile in scaled
    ]
    blocks = (block for row in layout for band in range(block_count) for n in row for block in jpegs[n][band])
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:

        def write(data, downsample, **options):
            scale = {"resolution": [1e4 / mpp / downsample] * 2, "resolutionunit": "centimeter"}
            options |= {"compression": compression, "compressionargs": quality}
            # OpenSlide reads JPEG 2000 only in Aperio's files, whose levels are plain pages.
            aperio = {"description": f"Aperio|MPP = {mpp}", "subfiletype": 0} if codec != "JPEG" else {}
            tiff.write(data, tile=(256, 256), metadata=None, **scale, **options | aperio)

        write(blocks, 1, shape=(*(size_px * n for n in layout.shape), 3), dtype="uint8")
        for downsample in (4, 16):
            downsampled = np.stack(
                [
                    cv2.resize(tile, [size_px // downsample] * 2, interpolation=cv2.INTER_AREA)
                    for tile in scaled
                ]
            )
            write(np.vstack([np.hstack(downsampled[row]) for row in layout]), downsample, subfiletype=1)
    return path
