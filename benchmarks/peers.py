"""The peers' side of `make bench`. It runs in their own environment, and prints JSON.

    python peers.py macenko TILES.npy | tiling OUT SLIDE... | map OUT SLIDE ENCODER SMALL_SLIDE PRECISION

Imports and a first warm-up run are not timed.
"""

import json
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import plain
import torch


def time_call(function):
    start = time.perf_counter()
    tiles = function()
    return {"tiles": tiles, "seconds": time.perf_counter() - start}


def measure_macenko(file):
    import stainx
    from tiatoolbox.tools.stainnorm import MacenkoNormalizer

    tiles, tia, batched = np.load(file), MacenkoNormalizer(), stainx.Macenko(device="cpu")
    tia.fit(tiles[0])
    batches = torch.from_numpy(tiles).permute(0, 3, 1, 2).contiguous().split(4)
    batched.fit(batches[0][:1])
    normalizers = {
        "torchstain": lambda: len(list(map(plain.normalize_macenko, tiles))),
        "tiatoolbox": lambda: len(list(map(tia.transform, tiles))),
        "stainx": lambda: sum(len(batched.transform(batch)) for batch in batches),
    }
    return {
        name: min((time_call(normalizer) for _ in range(2)), key=lambda run: run["seconds"])
        for name, normalizer in normalizers.items()
    }


def tile_with_lazyslide(path, size_px):
    import lazyslide
    from wsidata import open_wsi

    slide = open_wsi(path, store=None)
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, size_px, mpp=256 / size_px, slide_mpp=slide.properties.mpp or 0.5)
    return slide


def measure_tiling(out, *paths):
    """Time each peer's own mask and reader, with the fastest Macenko and no quality rules."""
    from tiatoolbox.tools.patchextraction import SlidingWindowPatchExtractor
    from tiatoolbox.wsicore.wsireader import WSIReader

    def read_with_tiatoolbox(path):
        reader = WSIReader.open(path)
        reader = reader if reader.info.mpp is not None else WSIReader.open(path, mpp=0.5)
        mask = reader.tissue_mask("otsu", 8, "mpp")
        return SlidingWindowPatchExtractor(
            reader, 512, mask, 0.5, "mpp", within_bound=True, min_mask_ratio=0.3
        )

    def read_with_lazyslide(path):
        return (tile.image for tile in tile_with_lazyslide(path, 512).iter.tile_images("tiles"))

    def run(read, slides, max_tile_count=None):
        return sum(
            plain.write_tiles(map(plain.normalize_macenko, islice(read(path), max_tile_count)), out)
            for path in slides
        )

    results = {}
    for name, read in {"tiatoolbox": read_with_tiatoolbox, "LazySlide": read_with_lazyslide}.items():
        run(read, paths[:1], 2)
        results[name] = time_call(partial(run, read, paths))
    return results


def embed_with_lazyslide(_, path, network, prepare, batch_size, use_bfloat16):
    import lazyslide

    slide = tile_with_lazyslide(path, 224)
    options = {"model_name": "encoder", "device": "cpu", "pbar": False, "return_features": True}
    options |= {
        "amp": use_bfloat16,
        "autocast_dtype": torch.bfloat16,
        "transform": prepare,
        "batch_size": batch_size,
    }
    return slide["tiles"].bounds.to_numpy(), lazyslide.tl.feature_extraction(slide, network, **options)


def embed_with_tiatoolbox(out, path, network, prepare, batch_size, use_bfloat16):
    """It has no setting for mixed precision, so it is given a model that uses it."""
    import zarr
    from tiatoolbox.models.engine.deep_feature_extractor import DeepFeatureExtractor
    from tiatoolbox.models.engine.io_config import IOPatchPredictorConfig
    from tiatoolbox.models.models_abc import ModelABC

    class Model(ModelABC):
        def forward(self, images):
            return network(images)

        @staticmethod
        def infer_batch(model, batch_data, device):
            with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=use_bfloat16):
                return [model(batch_data).numpy()]

    model = Model()
    model.preproc_func = prepare
    reading = IOPatchPredictorConfig([{"units": "mpp", "resolution": 256 / 224}], (224, 224), (224, 224))
    options = {"patch_mode": False, "save_dir": f"{out}/tiatoolbox", "overwrite": True, "output_type": "zarr"}
    engine = DeepFeatureExtractor(model, batch_size, verbose=False)
    [file] = engine.run([Path(path)], ioconfig=reading, **options).values()
    return (zarr.open(file, mode="r")[name][:] for name in ("coordinates", "features"))


def measure_map(out, path, encoder, small_slide, precision):
    """Time each peer with mixed precision, histoslam's batch size, and tiles at the encoder's size."""
    import timm
    from torchvision import transforms

    size, batch_size = ({"img_size": 224}, 8) if encoder.startswith("vit") else ({}, 32)
    network = timm.create_model(encoder, pretrained=True, num_classes=0, **size).eval()
    network.register_forward_hook(lambda _, __, output: output.float())  # neither can store bfloat16
    prepare = transforms.Compose([lambda tile: try_normalize(np.asarray(tile)), *plain.PREPARE])

    def run(extract, slide):
        use_bfloat16 = precision != "float32" and torch.cpu._is_avx512_bf16_supported()
        boxes, features = extract(out, slide, network, prepare, batch_size, use_bfloat16)
        plain.draw_map(boxes[:, :2], features[:, 0], f"{out}/peer.png")
        return len(features)

    results = {}
    for name, extract in {"tiatoolbox": embed_with_tiatoolbox, "LazySlide": embed_with_lazyslide}.items():
        run(extract, small_slide)
        results[name] = time_call(partial(run, extract, path))
    return results


def try_normalize(tile):
    """Return `tile` normalized; unchanged if it is background, which the peers' masks let through."""
    try:
        return plain.normalize_macenko(tile)
    except (IndexError, RuntimeError):
        return tile


if __name__ == "__main__":
    print(
        json.dumps(
            {"macenko": measure_macenko, "tiling": measure_tiling, "map": measure_map}[sys.argv[1]](
                *sys.argv[2:]
            )
        )
    )
