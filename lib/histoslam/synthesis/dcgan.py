"""The conditional DCGAN of Krause et al. (2021), for images of 64 to 512 px."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import softplus

from histoslam.config.schema import PaperGenerator
from histoslam.synthesis.base import Autocast, Gan

NOISE_SIZE = 100
EMBEDDING_SIZE = 50
# Channels of each layer, by image size. At 512 px, the variant in the authors' README (their code has three).
GENERATOR_WIDTHS = {
    64: (256, 128, 64),
    128: (512, 256, 128, 64),
    256: (512, 384, 256, 128, 64),
    512: (768, 640, 512, 384, 256, 128),
}
DISCRIMINATOR_WIDTHS = {
    64: (64, 128, 256, 512),
    128: (64, 128, 256, 384, 512),
    256: (64, 128, 256, 384, 512, 512),
    512: (64, 128, 256, 384, 384, 512, 512),
}


def _build_label_embedding(class_count: int, size_px: int) -> nn.Module:
    """Return a module that maps each label to one image channel of `size_px` × `size_px`."""
    embedding = nn.Embedding(class_count, EMBEDDING_SIZE)
    projection = nn.Linear(EMBEDDING_SIZE, size_px**2)
    return nn.Sequential(embedding, projection, nn.Unflatten(1, (1, size_px, size_px)))


def _initialize_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d) and module.bias is not None:
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)


class PaperGeneratorNetwork(nn.Module):
    """Transposed convolutions that upsample projected noise and the label's channel to an image."""

    def __init__(self, class_count: int, size_px: int) -> None:
        super().__init__()
        widths = GENERATOR_WIDTHS[size_px]
        self.project = nn.Sequential(nn.Linear(NOISE_SIZE, 4 * 4 * 1024), nn.Unflatten(1, (1024, 4, 4)))
        self.label = _build_label_embedding(class_count, 4)
        self.layers = nn.Sequential(nn.ConvTranspose2d(1024 + 1, widths[0], kernel_size=5))
        for in_channels, out_channels in pairwise((*widths, 3)):
            upsample = nn.ConvTranspose2d(in_channels, out_channels, 5, stride=2, padding=2, output_padding=1)
            self.layers.extend([nn.BatchNorm2d(in_channels, eps=5e-5), nn.ReLU(), upsample])
        self.apply(_initialize_weights)

    def forward(self, labels: torch.Tensor, per_patient: int = 1) -> torch.Tensor:
        """Return an image for each label. All are independent: `per_patient` is ignored."""
        noise = torch.randn(len(labels), NOISE_SIZE, device=labels.device)
        return self.layers(torch.cat([self.project(noise), self.label(labels)], dim=1)).float().tanh()


class PaperDiscriminatorNetwork(nn.Module):
    """Strided convolutions over an image, with its label as a fourth channel."""

    def __init__(self, class_count: int, size_px: int) -> None:
        super().__init__()
        widths = DISCRIMINATOR_WIDTHS[size_px]
        self.dropout = nn.Dropout(0.25)
        self.label = _build_label_embedding(class_count, size_px)
        self.layers = nn.Sequential(nn.Conv2d(3 + 1, widths[0], 5, stride=2, padding=2), nn.LeakyReLU(0.2))
        for in_channels, out_channels in pairwise(widths):
            downsample = nn.Conv2d(in_channels, out_channels, 5, stride=2, padding=2)
            self.layers.extend([downsample, nn.BatchNorm2d(out_channels), nn.LeakyReLU(0.2)])
        self.layers.append(nn.Conv2d(widths[-1], 1, kernel_size=4))
        self.apply(_initialize_weights)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return a logit for each image: positive for real, negative for synthetic."""
        return self.layers(torch.cat([self.dropout(images), self.label(labels)], dim=1)).float().flatten()


class PaperGan(Gan):
    """The paper's GAN. `classes` is the number of classes, and `side` the image size in pixels."""

    def __init__(self, classes: int, side: int, settings: PaperGenerator, device: torch.device) -> None:
        super().__init__()
        self.flip_share = settings.flip_share
        self.generator = PaperGeneratorNetwork(classes, side)
        self.discriminator = PaperDiscriminatorNetwork(classes, side)
        self.configure_training(device, settings.learning_rate, betas=(0.5, 0.999))

    def step(
        self, images: torch.Tensor, labels: torch.Tensor, iteration: torch.Tensor, autocast: Autocast
    ) -> torch.Tensor:
        """Update both networks, and return the generator's and the discriminator's cross-entropy."""
        with autocast():
            real_logits = self.discriminator(images, labels)
            fake_logits = self.discriminator(self.generator(labels), labels)
        # Label noise: the first real tiles of the batch, which is shuffled, count as fake.
        flip_count = int(self.flip_share * len(real_logits))
        real_logits = torch.cat([-real_logits[:flip_count], real_logits[flip_count:]])
        generator_loss = softplus(-fake_logits).mean()
        discriminator_loss = softplus(-real_logits).mean() + softplus(fake_logits).mean()
        # As in the authors' code, both gradients come from one forward pass.
        self.zero_grad()
        generator_loss.backward(inputs=list(self.generator.parameters()), retain_graph=True)
        discriminator_loss.backward(inputs=list(self.discriminator.parameters()))
        for optimizer in self.optimizers:
            optimizer.step()
        return torch.stack([generator_loss, discriminator_loss]).detach()
