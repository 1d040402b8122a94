"""The papers' recipe: train the last layers of a pretrained network on flipped, class-balanced tiles."""

import copy
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional

from histoslam.config.schema import Finetune
from histoslam.exceptions import InputError
from histoslam.features.backbones import Backbone
from histoslam.features.encoder import Encoder
from histoslam.features.factory import load_backbone
from histoslam.mil.classifier import Classifier, load_classifier, save_classifier
from histoslam.mil.tiles import Tiles
from histoslam.preprocessing.tile_store import read_batches
from histoslam.utils.devices import CudaGraphStep, choose_device, create_adam_optimizer, make_autocast_context
from histoslam.utils.io import hash_file, hash_values, random_for, write_bytes
from histoslam.utils.parallel import report_progress
from histoslam.utils.source_hash import get_modified_source_digests

VERSION = 2  # part of the cache key: increment it when a change affects the trained weights


def finetune_classifier(
    tiles: Tiles, classes: tuple[str, ...], encoder: Encoder, settings: Finetune, seed: int
) -> Classifier:
    """Return `encoder` with a head, trained on `tiles`, or read from the cache.

    `tiles` need a `weight`, as from `Bags.balanced`. Raise `InputError` if training diverges.
    """
    table = tiles.table.drop(columns="slide_index", errors="ignore")
    source_digests = get_modified_source_digests("finetune")
    key = hash_values(VERSION, encoder.key, settings, table, classes, seed, *source_digests)
    directory = tiles.cache.directory / "models" / key
    with suppress(InputError):  # missing or damaged
        return load_classifier(directory)[0]
    save_classifier(_train_classifier(tiles, classes, encoder, settings, seed, directory), directory)
    return load_classifier(directory)[0]


def _train_classifier(
    tiles: Tiles, classes: tuple[str, ...], encoder: Encoder, settings: Finetune, seed: int, directory: Path
) -> Classifier:
    """Return the fine-tuned classifier. Its encoder's weights are written to `directory`."""
    device = choose_device(tiles.cache.device)
    rng = random_for(seed, "finetune")
    backbone = load_backbone(encoder.name, encoder.input_px, encoder.weights, device)
    torch.manual_seed(int(rng.integers(2**63)))  # for networks with dropout
    torch.backends.cudnn.deterministic = True
    head = nn.Linear(encoder.width or 0, len(classes), device=device)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)  # a random head would backpropagate noise into the pretrained layers
    model = nn.Sequential(backbone, head)
    optimizer = _create_optimizer(backbone, head, settings)

    locations = tiles.get_locations()
    labels = torch.from_numpy(tiles.labels(classes))
    tile_weights = tiles.table.weight.to_numpy()
    is_validation = select_validation_tiles(tiles.table, settings.validation_share, rng)

    def compute_losses(images: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with make_autocast_context(device, encoder.precision):
            logits = model(images.to(device))
        return functional.cross_entropy(logits.float(), targets.to(device), reduction="none")

    def train_batch(images: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = compute_losses(images, targets).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def compute_validation_loss() -> float:
        model.eval()
        batch_count = math.ceil(is_validation.sum() / settings.batch_size)
        batch_rows = np.array_split(np.flatnonzero(is_validation), batch_count)
        batches = read_batches([[locations[row] for row in rows] for rows in batch_rows], encoder.input_px)
        pairs = zip(map(torch.from_numpy, batches), batch_rows, strict=True)
        losses = torch.cat([compute_losses(images, labels[rows]) for images, rows in pairs])
        model.train()
        return float(np.average(losses.cpu(), weights=tile_weights[is_validation]))

    # Weighted sampling balances the classes in every epoch, whereas undersampling would discard tiles.
    probabilities = np.where(is_validation, 0, tile_weights)
    probabilities /= np.bincount(labels, probabilities)[labels] * len(classes)
    steps_per_epoch = count_steps_per_epoch(tiles.table[~is_validation], settings.batch_size)
    step_count = settings.steps or settings.epochs * steps_per_epoch
    schedule = rng.choice(len(tiles), (step_count, settings.batch_size), p=probabilities)
    flips = rng.integers(4, size=schedule.shape)
    batches = read_batches(([locations[row] for row in rows] for rows in schedule), encoder.input_px, flips)

    # Train, validate after each epoch, and stop early if the validation loss no longer falls.
    run_step = CudaGraphStep(train_batch, device)
    model.train()
    best_loss = math.inf
    best_state = None
    stale_epoch_count = 0
    progress = report_progress(schedule, step_count, f"Fine-tuning on {len(tiles):,} tiles")
    for step, rows in enumerate(progress, 1):
        run_step(torch.from_numpy(next(batches)), labels[rows])
        if is_validation.any() and (step % steps_per_epoch == 0 or step == step_count):
            loss = compute_validation_loss()
            if loss < best_loss:
                best_loss = loss
                best_state = copy.deepcopy(model.state_dict())
                stale_epoch_count = 0
                continue
            stale_epoch_count += 1
            if stale_epoch_count >= settings.patience:
                print(f"Stopped early at step {step}; keeping the weights with held-out loss {best_loss:.3f}")
                break
    if best_state:
        model.load_state_dict(best_state)

    weight, bias = (parameter.detach().cpu().numpy().astype(float) for parameter in head.parameters())
    if not np.isfinite(weight).all():
        raise InputError(f"Fine-tuning diverged. Lower finetune.learning_rate = {settings.learning_rate:g}.")
    weights_path = directory / "encoder.safetensors"
    write_bytes(weights_path, backbone.serialize_weights())
    trained_encoder = replace(encoder, digest=hash_file(weights_path), weights=weights_path, frozen=False)
    return Classifier(classes, trained_encoder, weight, bias)


def _create_optimizer(backbone: Backbone, head: nn.Linear, settings: Finetune) -> torch.optim.Optimizer:
    """Return Adam over `head` and the last `trainable_share` of the backbone, whose rest is frozen."""
    parameters = list(backbone.parameters())[::-1]
    sizes = np.array([parameter.numel() for parameter in parameters])
    for parameter, later_size in zip(parameters, sizes.cumsum() - sizes, strict=True):
        parameter.requires_grad_(bool(later_size < settings.trainable_share * sizes.sum()))
    groups: list[dict[str, object]] = [
        {"params": [parameter for parameter in parameters if parameter.requires_grad]},
        {"params": head.parameters(), "lr": settings.learning_rate * settings.head_rate_factor},
    ]
    return create_adam_optimizer(
        groups, head.weight.device, lr=settings.learning_rate, weight_decay=settings.weight_decay
    )


def select_validation_tiles(tiles: pd.DataFrame, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of the validation tiles: those of a random `fraction` of each class's patients.

    A patient is never divided, and every class keeps at least one training patient.
    """
    held_out: set[str] = set()
    patients_by_class = [set(group) for _, group in tiles.groupby("class", observed=True).patient]
    for patients in patients_by_class:
        target_count = max(round(fraction * len(patients)), 1) if fraction else 0
        for patient in rng.permutation(sorted(patients)):
            can_hold_out = all(members - held_out - {patient} for members in patients_by_class)
            if can_hold_out and len(held_out & patients) < target_count:
                held_out.add(patient)
    return tiles.patient.isin(held_out).to_numpy()


def count_steps_per_epoch(tiles: pd.DataFrame, batch_size: int) -> int:
    """Return the batch count of the papers' undersampled set: the smallest class's size, for each class."""
    class_sizes = tiles.groupby("class", observed=True).size()
    return math.ceil(class_sizes.min() * len(class_sizes) / batch_size)
