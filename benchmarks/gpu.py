"""Embedding and fine-tuning on a CUDA card: against plain loops, and against the CPU's results.

    python benchmarks/gpu.py STUDY TARGET

The study must be preprocessed. Its `[training]` encoder embeds. Needs nvidia-ml-py, for the utilization.
"""

import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import plain
import safetensors.torch
import timm
import torch
import torchvision

import histoslam as hs
from histoslam.config.schema import Training
from histoslam.features.encoder import load_pretrained_encoder
from histoslam.features.factory import load_backbone
from histoslam.mil.finetune import finetune_classifier
from histoslam.preprocessing.tile_store import open_store

STEPS, BATCH_SIZE, PASSES = 800, 64, 15


def measure_rate(description, tiles, function):
    """Print and return tiles per second, with the card's mean utilization."""
    samples, done = [], threading.Event()

    def poll_utilization():
        while not done.wait(0.1):
            samples.append(torch.cuda.utilization())

    threading.Thread(target=poll_utilization, daemon=True).start()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    rate = tiles / (time.perf_counter() - start)
    done.set()
    print(f"{description:48} {rate:8,.0f} tiles/s  {np.mean(samples):3.0f}% busy", flush=True)
    return rate


def measure_embedding(bags, files):
    study, slides = bags.source.study, bags.slides
    encoder = load_pretrained_encoder(study, study.settings.training.model_copy(update={"input_px": 224}))
    stores = [
        (study.paths.get_store_path(slide.store), range(slide.n_tiles)) for slide in slides.itertuples()
    ]

    def embed(device, precision, selected_stores):
        return np.concatenate(
            list(replace(encoder, precision=precision).embed_stores(selected_stores, device))
        )

    exact = embed("cpu", "float32", stores[:1]).astype(float)
    for precision in ("float32", "bfloat16"):
        error = np.linalg.norm(embed("cuda", precision, stores[:1]) - exact) / np.linalg.norm(exact)
        print(f"CUDA in {precision} differs from the CPU in float32 by {error:.1e} of the features' norm")
    network = load_backbone(encoder.name, encoder.input_px, encoder.weights, torch.device("cuda")).network
    count = len(files) * PASSES
    plain_rate = measure_rate("Embedding, plain", count, lambda: plain.embed(network, files * PASSES, "cuda"))
    our_rate = measure_rate("Embedding, histoslam", count, lambda: embed("cuda", "bfloat16", stores * PASSES))
    print(f"ratio {our_rate / plain_rate:.1f}")


def measure_finetuning(bags, files, labels, name, network, directory):
    """Print both rates for one network. Random weights take as long as pretrained ones."""
    safetensors.torch.save_file(network.state_dict(), weights := directory / f"{name}.safetensors")
    options = {"steps": STEPS, "batch_size": BATCH_SIZE, "trainable_share": 0.77}
    training = Training(
        recipe="finetune", encoder=name, weights=weights, finetune=options, precision="bfloat16"
    )
    tiles = bags.where(bags.slides["class"].isin(bags.classes)).balanced()
    encoder, count = load_pretrained_encoder(bags.source.study, training), STEPS * BATCH_SIZE
    plain_rate = measure_rate(
        f"Fine-tuning {name}, plain",
        count,
        lambda: plain.finetune(network, files, labels, device="cuda", **options),
    )
    our_rate = measure_rate(
        f"Fine-tuning {name}, histoslam",
        count,
        lambda: finetune_classifier(tiles, bags.classes, encoder, training.finetune, seed=time.time_ns()),
    )
    print(f"ratio {our_rate / plain_rate:.1f}")


def main(directory):
    study = hs.open_study(sys.argv[1])
    bags = study.bags(sys.argv[2])
    tumor = bags.where(bags.slides.tissue == "tumor")
    stores = [open_store(study.paths.get_store_path(store)) for store in tumor.slides.store]
    files, labels = plain.write_tile_files(stores, directory / "tiles"), tumor.tiles.labels(bags.classes)
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}, {len(files)} tiles")
    measure_embedding(tumor, files)
    measure_finetuning(
        bags, files, labels, "shufflenet_v2_x1_0", torchvision.models.shufflenet_v2_x1_0(), directory
    )
    measure_finetuning(bags, files, labels, "resnet18", timm.create_model("resnet18"), directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
