"""The interface between the training loop and a GAN architecture.

Images are tensors of batch × RGB × rows × columns, with values from -1 to 1. Labels are class indices.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from histoslam.utils.devices import create_adam_optimizer, move_to_device

Autocast = Callable[[], AbstractContextManager[object]]  # creates the mixed-precision context


class Batch(NamedTuple):
    """A batch of real training tiles."""

    images: torch.Tensor
    labels: torch.Tensor
    origins: np.ndarray  # a row for each image: its patient index and its tile index


class Gan(nn.Module, ABC):
    """A generator, a discriminator, and their optimizers in that order."""

    generator: nn.Module
    discriminator: nn.Module
    optimizers: list[torch.optim.Optimizer]

    def configure_training(
        self, device: torch.device, learning_rate: float, betas: tuple[float, float]
    ) -> None:
        """Move both networks to `device`, and create an Adam optimizer for each."""
        move_to_device(self, device)
        self.optimizers = [
            create_adam_optimizer(network.parameters(), device, lr=learning_rate, betas=betas)
            for network in (self.generator, self.discriminator)
        ]

    @property
    def sampler(self) -> nn.Module:
        """Return the module that is saved. It maps labels to images, with noise from torch's global RNG."""
        return self.generator

    def describe_layers(self) -> list[dict[str, str]]:
        """Return a table row for each linear, convolutional or embedding layer of both networks."""
        return [
            {
                "Network": network_name,
                "Layer": layer_name,
                "Kind": type(layer).__name__.removeprefix("Parametrized"),
                "Weights": " × ".join(map(str, layer.weight.shape)),
            }
            for network_name, network in (
                ("generator", self.generator),
                ("discriminator", self.discriminator),
            )
            for layer_name, layer in network.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d | nn.Embedding)
        ]

    def prepare(self, sample_batch: Callable[[int], Batch], autocast: Autocast) -> None:
        """Fit any statistics that the first step needs. `sample_batch` takes the batch size."""

    @abstractmethod
    def step(
        self, images: torch.Tensor, labels: torch.Tensor, iteration: torch.Tensor, autocast: Autocast
    ) -> torch.Tensor:
        """Update both networks on one real batch, and return the generator's and the discriminator's loss."""
