"""The default GAN: its convolutional networks, its hinge and conditioning losses, and its averaged generator.

Generator files and checkpoints store the attribute names of all submodules and parameters.
"""

import copy
import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import leaky_relu, relu, smooth_l1_loss
from torch.nn.utils.parametrizations import spectral_norm

from histoslam.config.schema import DefaultGenerator
from histoslam.features.backbones import Backbone
from histoslam.synthesis.base import Autocast, Batch, Gan
from histoslam.synthesis.conditioning import (
    CONTENT_COMPONENT_COUNT,
    LAYOUT_COMPONENT_COUNT,
    LAYOUT_GRID_SIZE,
    ConditionEncoder,
    ConditionPrior,
    get_summary_size,
)

NOISE_SIZE = 16
STYLE_SIZE = 128
NEGATIVE_SLOPE = 0.2  # of every leaky ReLU
MATCHING_LOSS_WEIGHT = 3.0
CLASS_LOSS_WEIGHT = 1.0
FIT_BATCHES = 160  # the number of batches to which the condition encoder and the prior are fitted
FIT_BATCH_SIZE = 32


class EdgeConvolution(nn.Conv2d):  # stored name, in the table of layers in `generator.json`
    """A 3×3 convolution with replicate padding. Under autocast, `padding_mode` makes a slow float32 copy."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return the convolution of `x`, with the same height and width."""
        with torch.autocast("cpu", enabled=False):
            x = functional.pad(x, (1, 1, 1, 1), "replicate")
        return super().forward(x)


class UpsampleBlock(nn.Module):
    """Doubles the resolution by interpolation, which avoids a transposed convolution's checkerboard."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.convolve = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.normalize = nn.BatchNorm2d(out_channels, affine=False)
        self.modulate = nn.Linear(STYLE_SIZE, 2 * out_channels)
        self.grain = nn.Parameter(torch.full((out_channels, 1, 1), 0.1))  # stored name: the noise scale

    def forward(self, x: torch.Tensor, style: torch.Tensor) -> torch.Tensor:
        """Return `x` upsampled, with noise added to each pixel, and scaled and shifted by `style`."""
        x = self.normalize(self.convolve(functional.interpolate(x, scale_factor=2, mode="bilinear")))
        noise = torch.randn(len(x), 1, *x.shape[2:], device=x.device)
        x = torch.addcmul(x, self.grain.to(x.dtype), noise.to(x.dtype))
        gain, shift = self.modulate(style)[..., None, None].chunk(2, dim=1)
        return leaky_relu(torch.addcmul(shift, x, 1 + gain), NEGATIVE_SLOPE)


class DefaultGeneratorNetwork(nn.Module):
    """Maps conditioning vectors to images. Every layer's channel count is a multiple of `width`."""

    def __init__(self, class_count: int, size_px: int, width: int) -> None:
        super().__init__()
        self.summary_size = get_summary_size(class_count)
        block_count = int(math.log2(size_px // LAYOUT_GRID_SIZE)) - 1
        widths = [factor * width for factor in (8, 8, 8, 6, 4, 3, 2)[-block_count - 1 :]]
        self.style = nn.Sequential(
            nn.Linear(NOISE_SIZE + self.summary_size, STYLE_SIZE),
            nn.LeakyReLU(NEGATIVE_SLOPE),
            nn.Linear(STYLE_SIZE, STYLE_SIZE),
            nn.LeakyReLU(NEGATIVE_SLOPE),
        )
        self.first = nn.Conv2d(NOISE_SIZE + LAYOUT_COMPONENT_COUNT, widths[0], 3, padding=1)
        self.first_style = nn.Linear(STYLE_SIZE, widths[0])
        self.doublings = nn.ModuleList(  # stored name: the upsampling blocks
            UpsampleBlock(in_channels, out_channels) for in_channels, out_channels in pairwise(widths)
        )
        self.refine = EdgeConvolution(widths[-1], widths[-1])
        # The last upsampling is a pixel shuffle, which avoids a convolution at full resolution.
        # Its four subpixels start with equal weights.
        self.last = EdgeConvolution(widths[-1], 4 * 3)
        self.last.weight.data = self.last.weight.data[::4].repeat_interleave(4, dim=0)
        self.last.bias = nn.Parameter(torch.zeros(4 * 3))

    def forward(self, conditions: torch.Tensor) -> torch.Tensor:
        """Return an image for each conditioning vector, with noise from torch's global RNG."""
        grid_shape = (LAYOUT_GRID_SIZE, LAYOUT_GRID_SIZE)
        summary = conditions[:, : self.summary_size]
        layout = conditions[:, self.summary_size :].unflatten(1, (LAYOUT_COMPONENT_COUNT, *grid_shape))
        style_noise = torch.randn(len(conditions), NOISE_SIZE, device=conditions.device)
        style = self.style(torch.cat([style_noise, summary], dim=1))
        layout_noise = torch.randn(len(conditions), NOISE_SIZE, *grid_shape, device=conditions.device)
        x = torch.cat([layout_noise, layout], dim=1).contiguous(memory_format=torch.channels_last)
        x = leaky_relu(self.first(x) + self.first_style(style)[..., None, None], NEGATIVE_SLOPE)
        for block in self.doublings:
            x = block(x, style)
        x = leaky_relu(self.refine(x), NEGATIVE_SLOPE)
        return functional.pixel_shuffle(self.last(x), 2).float().tanh()


class Sampler(nn.Module):
    """The prior and the generator network, which together map labels to images."""

    def __init__(self, class_count: int, size_px: int, width: int) -> None:
        super().__init__()
        self.prior = ConditionPrior(class_count)
        self.generator = DefaultGeneratorNetwork(class_count, size_px, width)

    def forward(self, labels: torch.Tensor, per_patient: int = 1) -> torch.Tensor:
        """Return an image for each label. Every `per_patient` consecutive images are one patient's."""
        return self.generator(self.prior(labels, per_patient))


def _build_convolution(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
    """Return a spectrally normalized convolution, followed by a leaky ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=(kernel_size - 1) // 2)
    return nn.Sequential(spectral_norm(convolution), nn.LeakyReLU(NEGATIVE_SLOPE))


class ProjectionHead(nn.Module):
    """The output layer of a projection discriminator, conditioned on the conditioning vector's summary."""

    def __init__(self, channel_count: int, summary_size: int) -> None:
        super().__init__()
        self.direction = spectral_norm(nn.Linear(summary_size + 1, channel_count, bias=False))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, x: torch.Tensor, summary: torch.Tensor) -> torch.Tensor:
        """Return a logit for each patch of `x`: positive for real tissue that matches `summary`."""
        # The appended 1 gives the direction an unconditional term.
        direction = self.direction(functional.pad(summary / math.sqrt(summary.shape[1]), (0, 1), value=1))
        patches = x.permute(0, 2, 3, 1).flatten(1, 2)
        return (patches @ direction[..., None]).float() + self.bias


class DefaultDiscriminatorNetwork(nn.Module):
    """A patch discriminator at several scales, over pixels and over frozen pretrained feature maps."""

    def __init__(self, class_count: int, size_px: int, width: int, feature_widths: list[int]) -> None:
        super().__init__()
        self.summary_size = get_summary_size(class_count)
        level_count = int(math.log2(size_px // LAYOUT_GRID_SIZE))
        widths = [3, *(min(2**level, 4) * width for level in range(level_count))]
        self.halvings = nn.ModuleList(  # stored name: the downsampling blocks over pixels
            _build_convolution(in_channels, out_channels, kernel_size=4, stride=2)
            for in_channels, out_channels in pairwise(widths)
        )
        branch_width = 3 * width
        self.readers = nn.ModuleList(  # stored name: a branch over each pretrained feature map
            nn.Sequential(
                _build_convolution(in_channels, branch_width, kernel_size=3, stride=stride),
                _build_convolution(branch_width, branch_width, kernel_size=1, stride=1),
            )
            for in_channels, stride in zip(feature_widths, (2, 1), strict=True)
        )
        head_widths = widths[2:] + [branch_width] * len(feature_widths)
        self.verdicts = nn.ModuleList(  # stored name: the projection heads
            ProjectionHead(head_width, self.summary_size) for head_width in head_widths
        )

    def forward(
        self, images: torch.Tensor, feature_maps: list[torch.Tensor], conditions: torch.Tensor
    ) -> list[torch.Tensor]:
        """Return each head's patch logits. The first downsampling block has no head."""
        pyramid = [images]
        for block in self.halvings:
            pyramid.append(block(pyramid[-1]))
        branch_outputs = [branch(x) for branch, x in zip(self.readers, feature_maps, strict=True)]
        summary = conditions[:, : self.summary_size]
        return [head(x, summary) for head, x in zip(self.verdicts, pyramid[2:] + branch_outputs, strict=True)]


class DefaultGan(Gan):
    """The default GAN. `backbone` is the frozen convolutional network that encodes the conditions."""

    def __init__(
        self, class_count: int, size_px: int, settings: DefaultGenerator, backbone: Backbone
    ) -> None:
        super().__init__()
        self.summary_size = get_summary_size(class_count)
        self.describer = ConditionEncoder(backbone, class_count, size_px)  # stored name: the encoder
        self.averaged = Sampler(class_count, size_px, settings.width)
        self.generator = copy.deepcopy(self.averaged.generator)
        self.averaged.eval().requires_grad_(False)
        self.discriminator = DefaultDiscriminatorNetwork(
            class_count, size_px, settings.width, self.describer.channel_counts
        )
        self.configure_training(backbone.mean.device, settings.learning_rate, betas=(0.0, 0.99))

    @property
    def sampler(self) -> nn.Module:
        """Return the prior together with the moving average of the generator."""
        return self.averaged

    @torch.no_grad()
    def prepare(self, sample_batch: Callable[[int], Batch], autocast: Autocast) -> None:
        """Fit the condition encoder and the prior to `FIT_BATCHES` batches of training tiles."""
        encoder = self.describer
        encoder.fit_standardization(sample_batch(2 * FIT_BATCH_SIZE).images)
        pooled_batches = []
        label_batches = []
        origin_batches = []
        for _ in range(FIT_BATCHES):
            batch = sample_batch(FIT_BATCH_SIZE)
            with autocast():
                pooled_batches.append(encoder.pool_feature_maps(encoder.compute_feature_maps(batch.images)))
            label_batches.append(batch.labels)
            origin_batches.append(batch.origins)
        labels = torch.cat(label_batches)
        origins = np.concatenate(origin_batches)
        conditions = encoder.fit_projections(torch.cat(pooled_batches), labels)
        self.averaged.prior.fit(conditions.cpu().double().numpy(), labels.cpu().numpy(), origins)

    def step(
        self, images: torch.Tensor, labels: torch.Tensor, iteration: torch.Tensor, autocast: Autocast
    ) -> torch.Tensor:
        """Update the discriminator, the generator and its average, and return the two losses.

        `labels` is unused: the class enters through the conditioning vectors of `images`.
        """
        encoder = self.describer
        generator_optimizer, discriminator_optimizer = self.optimizers
        with autocast():
            real_maps = encoder.compute_feature_maps(images)
        real_pooled = encoder.pool_feature_maps(real_maps)
        conditions = encoder.encode_condition(real_pooled)

        self.discriminator.requires_grad_(True)
        with autocast():
            fake_images = self.generator(conditions).contiguous(memory_format=torch.channels_last)
            fake_maps = encoder.compute_feature_maps(fake_images)
            all_images = torch.cat([images, fake_images.detach()])
            all_maps = [
                torch.cat([real_map, fake_map.detach()])
                for real_map, fake_map in zip(real_maps, fake_maps, strict=True)
            ]
            head_logits = self.discriminator(all_images, all_maps, conditions.repeat(2, 1))
        discriminator_loss = _compute_hinge_loss(head_logits, real_count=len(images))
        _step_optimizer(discriminator_optimizer, discriminator_loss)

        self.discriminator.requires_grad_(False)
        with autocast():
            head_logits = self.discriminator(fake_images, fake_maps, conditions)
        fake_pooled = encoder.pool_feature_maps(fake_maps)
        conditioning_loss = self._compute_conditioning_loss(fake_pooled, real_pooled, conditions)
        generator_loss = conditioning_loss - torch.stack([logits.mean() for logits in head_logits]).sum()
        _step_optimizer(generator_optimizer, generator_loss)

        self._update_average(iteration)
        return torch.stack([generator_loss, discriminator_loss]).detach()

    def _compute_conditioning_loss(
        self, fake_pooled: torch.Tensor, real_pooled: torch.Tensor, conditions: torch.Tensor
    ) -> torch.Tensor:
        """Return the mismatch between generated and real tiles in mean features, layout and class logits.

        Only means over large areas are matched: a loss on pixels would train the generator to copy tiles.
        """
        reconstructed = self.describer.encode_condition(fake_pooled)
        layout_columns = slice(self.summary_size, None)
        class_columns = slice(CONTENT_COMPONENT_COUNT, self.summary_size)
        feature_loss = smooth_l1_loss(fake_pooled.mean(dim=(2, 3)), real_pooled.mean(dim=(2, 3)))
        layout_loss = smooth_l1_loss(reconstructed[:, layout_columns], conditions[:, layout_columns])
        class_loss = smooth_l1_loss(reconstructed[:, class_columns], conditions[:, class_columns])
        return MATCHING_LOSS_WEIGHT * (feature_loss + layout_loss) + CLASS_LOSS_WEIGHT * class_loss

    @torch.no_grad()
    def _update_average(self, iteration: torch.Tensor) -> None:
        """Update the generator's moving average, whose window is about 5% of the iterations so far."""
        weight = (1 / (1 + 0.05 * iteration)).clamp(min=0.001)
        averaged_tensors = self.averaged.generator.state_dict().values()
        current_tensors = self.generator.state_dict().values()
        for averaged, current in zip(averaged_tensors, current_tensors, strict=True):
            if averaged.is_floating_point():
                averaged.lerp_(current, weight)


def _compute_hinge_loss(head_logits: list[torch.Tensor], real_count: int) -> torch.Tensor:
    """Return the discriminator's loss, summed over its heads. The first `real_count` images are real."""
    losses = [
        relu(1 - logits[:real_count]).mean() + relu(1 + logits[real_count:]).mean() for logits in head_logits
    ]
    return torch.stack(losses).sum()


def _step_optimizer(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
