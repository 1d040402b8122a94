"""Training a GAN with checkpoints, previews and a check for mode collapse, and sampling from its weights."""

import json
import math
import time
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from scipy.spatial.distance import pdist, squareform
from torch import nn

from histoslam.exceptions import InputError, format_exception
from histoslam.features.backbones import to_cpu_tensors
from histoslam.features.encoder import load_pretrained_encoder
from histoslam.features.factory import load_backbone
from histoslam.preprocessing.tile_store import apply_orientation
from histoslam.synthesis.base import Batch, Gan
from histoslam.synthesis.dcgan import PaperGan, PaperGeneratorNetwork
from histoslam.synthesis.experiment import (
    MODE_COLLAPSE_THRESHOLD,
    PREVIEW_TILE_COUNT,
    GeneratorRecipe,
    SynthesisPlan,
)
from histoslam.synthesis.projected_gan import DefaultGan, Sampler
from histoslam.utils.devices import (
    CudaGraphStep,
    choose_device,
    make_autocast_context,
    move_to_device,
    resolve_precision,
)
from histoslam.utils.io import atomic_write, random_for, write_array, write_bytes
from histoslam.utils.parallel import report_progress

SAMPLING_BATCH_SIZE = 25
PREVIEW_COUNT = 10  # in one training run
DIVERSITY_TILE_COUNT = 25  # of each class
CHECKPOINT_INTERVAL_SECONDS = 60


class TrainingImages:
    """A recipe's training tiles, decoded once into the file at `path` and then memory-mapped."""

    def __init__(
        self, plan: SynthesisPlan, recipe: GeneratorRecipe, path: Path, device: torch.device
    ) -> None:
        size_px = plan.settings.image_px
        expected_byte_count = len(recipe.tiles) * size_px * size_px * 3
        if not path.exists() or path.stat().st_size != expected_byte_count:
            with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
                for batch in recipe.tiles.iter_batches(size_px):
                    file.write(batch.tobytes())
        self.images = np.memmap(path, np.uint8, "r").reshape(-1, size_px, size_px, 3)
        labels = recipe.tiles.labels(recipe.classes)
        self.patient_indices = pd.factorize(recipe.tiles.table.patient)[0]
        self.indices_by_class = [np.flatnonzero(labels == label) for label in range(len(recipe.classes))]
        self.device = device
        self.orientation_count = 4 if recipe.architecture == "paper" else 8  # the paper only flips

    def sample_batch(self, rng: np.random.Generator, batch_size: int) -> Batch:
        """Return a shuffled batch with balanced classes, and each tile in a random orientation."""
        class_count = len(self.indices_by_class)
        first_label = rng.integers(class_count)
        labels = rng.permutation((np.arange(batch_size) + first_label) % class_count)
        candidates = [self.indices_by_class[label] for label in labels]
        tile_indices = [indices[rng.integers(len(indices))] for indices in candidates]
        orientations = rng.integers(self.orientation_count, size=batch_size)
        tiles = [
            apply_orientation(self.images[tile_index], orientation)
            for tile_index, orientation in zip(tile_indices, orientations, strict=True)
        ]
        return Batch(
            images=torch.from_numpy(np.stack(tiles)).to(self.device).permute(0, 3, 1, 2) / 127.5 - 1,
            labels=torch.from_numpy(labels).to(self.device),
            origins=np.column_stack([self.patient_indices[tile_indices], tile_indices]),
        )

    def measure_diversity(self, samples: np.ndarray) -> float:
        """Return the median nearest-neighbor distance of `samples`, relative to that of as many real tiles.

        `samples` has an array of images for each class, and the lowest ratio of any class is returned.
        It is about 1 for a good generator, and near 0 after mode collapse.
        """
        ratios = []
        for class_samples, tile_indices in zip(samples, self.indices_by_class, strict=True):
            real_images = self.images[random_for("diversity").permutation(tile_indices)[: len(class_samples)]]
            synthetic_distance = _compute_neighbor_distance(class_samples[: len(real_images)])
            real_distance = _compute_neighbor_distance(real_images)
            ratios.append(synthetic_distance / max(real_distance, 1e-9))
        return min(ratios)


def _compute_neighbor_distance(images: np.ndarray) -> float:
    """Return the median distance from each image to its nearest neighbor, in thumbnails of 16 px."""
    thumbnails = [cv2.resize(image, (16, 16), interpolation=cv2.INTER_AREA).ravel() for image in images]
    sorted_distances = np.sort(squareform(pdist(np.array(thumbnails, float))), axis=1)
    neighbor_rank = min(1, len(images) - 1)  # rank 0 is the image itself
    return float(np.median(sorted_distances[:, neighbor_rank]))


def train_gan(
    plan: SynthesisPlan, recipe: GeneratorRecipe, directory: Path, on_preview: Callable[[], object]
) -> dict[str, Any]:
    """Train the recipe's GAN in `directory`, resuming from its checkpoint, and return the training state.

    The state has the keys `iteration`, `seconds`, `precision`, `history` and `layers`. Each preview writes
    `<iteration>.npy` (samples) and `<iteration>.safetensors` (weights), and then calls `on_preview`.
    Raises `InputError` if a loss is not finite.
    """
    settings = getattr(plan.settings, recipe.architecture)
    seed = plan.study.settings.seed
    device = choose_device(plan.study.settings.run.device)
    training_images = TrainingImages(plan, recipe, directory / "work" / "tiles.bin", device)
    checkpoint_path = directory / "work" / "checkpoint"
    torch.backends.cudnn.deterministic = True

    setup_rng = _set_iteration_seed(seed, 0)
    gan = build_gan(plan, recipe, device)
    checkpoint_time = time.monotonic()
    precision = resolve_precision(device, plan.settings.precision)
    state: dict[str, Any] = {"iteration": 0, "seconds": 0.0, "precision": precision, "history": []}
    if checkpoint_path.exists():
        try:
            state = load_checkpoint(gan, checkpoint_path)
            print(f"Resuming the generator {recipe.name} after iteration {state['iteration']}")
        except SafetensorError:
            print(f"{checkpoint_path}: damaged, so the generator {recipe.name} restarts from iteration 0")
    autocast = partial(make_autocast_context, device, state["precision"])
    if state["iteration"] == 0:
        gan.prepare(partial(training_images.sample_batch, setup_rng), autocast)
        state["layers"] = gan.describe_layers()

    run_step = CudaGraphStep(partial(gan.step, autocast=autocast), device)
    preview_iterations = {
        math.ceil(settings.iterations * (index + 1) / PREVIEW_COUNT) for index in range(PREVIEW_COUNT)
    }
    iterations = range(state["iteration"] + 1, settings.iterations + 1)
    for iteration in report_progress(iterations, len(iterations), f"Training the generator {recipe.name}"):
        batch = training_images.sample_batch(_set_iteration_seed(seed, iteration), settings.batch_size)
        losses = run_step(batch.images, batch.labels, torch.tensor(iteration))
        is_preview = iteration in preview_iterations
        if not is_preview and time.monotonic() - checkpoint_time < CHECKPOINT_INTERVAL_SECONDS:
            continue
        generator_loss, discriminator_loss = losses.tolist()
        if not (math.isfinite(generator_loss) and math.isfinite(discriminator_loss)):
            raise InputError(
                f"{plan.study.file}: the generator {recipe.name} diverged by iteration {iteration}. "
                f"Lower synthesis.{recipe.architecture}.learning_rate from {settings.learning_rate:g}."
            )
        state["iteration"] = iteration
        state["seconds"] += time.monotonic() - checkpoint_time
        if is_preview:
            samples = _save_preview(gan.sampler, len(recipe.classes), directory, iteration)
            diversity = training_images.measure_diversity(samples)
            is_collapsed = diversity < MODE_COLLAPSE_THRESHOLD
            state["history"].append(
                {
                    "iteration": iteration,
                    "seconds": round(state["seconds"], 1),
                    "diversity": diversity,
                    "generator_loss": generator_loss,
                    "discriminator_loss": discriminator_loss,
                    "collapsed": is_collapsed,
                }
            )
            # Early in training, every generator has low diversity.
            if is_collapsed and iteration > settings.iterations / 4:
                print(
                    f"Collapse at iteration {iteration}: samples have {diversity:.0%} of the real diversity."
                )
            on_preview()
        save_checkpoint(gan, state, checkpoint_path)
        checkpoint_time = time.monotonic()
    return state


def _set_iteration_seed(seed: int, iteration: int) -> np.random.Generator:
    """Seed torch for `iteration` and return its NumPy RNG, so that checkpoints need no RNG state."""
    rng = random_for(seed, "gan", iteration)
    torch.manual_seed(int(rng.integers(2**63)))
    return rng


def _save_preview(sampler: nn.Module, class_count: int, directory: Path, iteration: int) -> np.ndarray:
    """Save the weights and a few samples from fixed latents, and return all the samples of each class."""
    seed = 0
    samples = np.stack(
        [generate_images(sampler, label, DIVERSITY_TILE_COUNT, seed) for label in range(class_count)]
    )
    write_array(directory / f"{iteration}.npy", samples[:, :PREVIEW_TILE_COUNT])
    weights = safetensors.torch.save(to_cpu_tensors(sampler.state_dict()))
    write_bytes(directory / f"{iteration}.safetensors", weights)
    return samples


def build_gan(plan: SynthesisPlan, recipe: GeneratorRecipe, device: torch.device) -> Gan:
    """Return an untrained GAN of the recipe's architecture. Raises `InputError` for an unsuitable encoder."""
    settings = plan.settings
    class_count = len(recipe.classes)
    if recipe.architecture == "paper":
        return PaperGan(class_count, settings.image_px, settings.paper, device)
    encoder = load_pretrained_encoder(plan.study, settings.get_encoder_settings("default"))
    backbone = load_backbone(encoder.name, encoder.input_px, encoder.weights, device)
    torch.manual_seed(torch.initial_seed())  # initial weights must not depend on whether a download ran
    try:
        return DefaultGan(class_count, settings.image_px, settings.default, backbone)
    except (AttributeError, ValueError):
        raise InputError(
            f"{plan.study.file}: synthesis.default.encoder is {encoder.name!r}, but must be a convolutional "
            "timm network with feature maps at strides 4 and 8, such as 'resnet18'."
        ) from None


def save_checkpoint(gan: Gan, state: dict[str, Any], path: Path) -> None:
    """Write the GAN's tensors, its optimizers' moments and the training `state` to `path`."""
    tensors = {f"gan.{name}": tensor for name, tensor in gan.state_dict().items()}
    for optimizer_index, optimizer in enumerate(gan.optimizers):
        for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
            for name, tensor in parameter_state.items():
                tensors[f"adam{optimizer_index}.{parameter_index}.{name}"] = tensor
    write_bytes(path, safetensors.torch.save(to_cpu_tensors(tensors), {"state": json.dumps(state)}))


def load_checkpoint(gan: Gan, path: Path) -> dict[str, Any]:
    """Restore `gan` and its optimizers from `path`, and return the training state."""
    tensors = safetensors.torch.load_file(path)
    gan.load_state_dict(
        {name.removeprefix("gan."): tensor for name, tensor in tensors.items() if name.startswith("gan.")}
    )
    for optimizer_index, optimizer in enumerate(gan.optimizers):
        for parameter_index, parameter in enumerate(optimizer.param_groups[0]["params"]):
            prefix = f"adam{optimizer_index}.{parameter_index}"
            # The fused update needs the moments in the parameter's memory layout.
            optimizer.state[parameter] = {
                "exp_avg": torch.empty_like(parameter).copy_(tensors[f"{prefix}.exp_avg"]),
                "exp_avg_sq": torch.empty_like(parameter).copy_(tensors[f"{prefix}.exp_avg_sq"]),
                "step": tensors[f"{prefix}.step"].to(parameter.device).clone(),
            }
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["state"])  # type: ignore[no-any-return]


def generate_images(
    sampler: nn.Module, label: int, count: int, seed: int, per_patient: int = 1
) -> np.ndarray:
    """Return `count` images of the class index `label`, as uint8 of tiles × rows × columns × RGB.

    One `seed` gives the same latents for every class and at every iteration of training. Every `per_patient`
    consecutive images belong to one synthetic patient.
    """
    was_training = sampler.training
    device = next(sampler.parameters()).device
    sampler.eval()
    torch.manual_seed(seed)
    batch_size = math.ceil(SAMPLING_BATCH_SIZE / per_patient) * per_patient  # no patient spans two batches
    labels = torch.full((batch_size,), label, device=device)
    with torch.no_grad():
        batches = [sampler(labels, per_patient) for _ in range(0, count, batch_size)]
    sampler.train(was_training)
    # The scale is fixed: stretching each batch's contrast would reveal that the tiles are synthetic.
    pixels = ((torch.cat(batches)[:count] + 1) * 127.5).round().byte()
    return pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()


@lru_cache(maxsize=1)
def load_sampler(
    *,
    architecture: str,
    class_count: int,
    size_px: int,
    width: int,
    weights_path: Path,
    digest: str,
    device: str,
) -> nn.Module:
    """Return the sampler with the weights at `weights_path`. Raises `InputError` if they do not fit it.

    `digest` serves only as a cache key, so that a replaced file is loaded again.
    """
    sampler: nn.Module
    if architecture == "paper":
        sampler = PaperGeneratorNetwork(class_count, size_px)
    else:
        sampler = Sampler(class_count, size_px, width)
    try:
        sampler.load_state_dict(upgrade_weights(safetensors.torch.load_file(weights_path), sampler))
    except (RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{weights_path}: not the weights of this generator ({format_exception(error)}). "
            "Copy the generator's directory again, or retrain it."
        ) from None
    return move_to_device(sampler, choose_device(device))


def upgrade_weights(tensors: dict[str, torch.Tensor], sampler: nn.Module) -> dict[str, torch.Tensor]:
    """Return a stored generator's `tensors` in the current format, for loading into `sampler`.

    Format 1 has no patient loadings. Zeros take their place, so that every tile is sampled independently.
    """
    if isinstance(sampler, Sampler):
        return {"prior.kinship": torch.zeros_like(sampler.prior.kinship)} | tensors
    return tensors
