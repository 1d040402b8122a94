"""The default generator's conditioning vector: encoding it from a tile, and its prior for each class.

A GAN that is conditioned only on the class tends to mode collapse. The default generator is conditioned on
a vector of two parts instead:

- the summary of the whole tile: principal components of its content, and then a logit for each class but one
- the layout: principal components at each position of a coarse grid

During training the vectors are encoded from real tiles, so the generator must learn every mode. Afterwards
they are sampled from a small Gaussian mixture for each class, and no real tile's vector is stored.
"""

import warnings

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits
from torch import nn
from torch.distributions import Categorical, MultivariateNormal
from torch.nn.functional import adaptive_avg_pool2d

from histoslam.features.backbones import Backbone

LAYOUT_GRID_SIZE = 4  # the layout's rows, and its columns
CONTENT_COMPONENT_COUNT = 16  # principal components of the whole tile
LAYOUT_COMPONENT_COUNT = 8  # principal components at each grid position
FEATURE_STRIDES = (4, 8)  # of the backbone's feature maps that are used
MAX_MIXTURE_COMPONENT_COUNT = 4
MIN_TILES_PER_COMPONENT = 100  # a mixture component that is fitted to a few tiles would memorize them
MAX_INTRA_PATIENT_CORRELATION = 0.9


def get_summary_size(class_count: int) -> int:
    """Return the length of the conditioning vector's summary: its content components and class logits."""
    return CONTENT_COMPONENT_COUNT + class_count - 1


class ConditionEncoder(nn.Module):
    """The early layers of a frozen pretrained network, and their projections to a conditioning vector."""

    def __init__(self, backbone: Backbone, class_count: int, size_px: int) -> None:
        super().__init__()
        self.backbone = backbone.eval().requires_grad_(False)
        strides = [stage["reduction"] for stage in backbone.network.feature_info]
        self.stage_indices = [strides.index(stride) for stride in FEATURE_STRIDES]
        blank_image = torch.zeros(1, 3, size_px, size_px, device=backbone.mean.device)
        self.channel_counts = [feature_map.shape[1] for feature_map in self._compute_raw_maps(blank_image)]
        channel_count = sum(self.channel_counts)
        shapes = {
            "mean": (channel_count, 1, 1),
            "scale": (channel_count, 1, 1),  # each channel's standard deviation over pixels
            "spread": (channel_count, 1, 1),  # each channel's standard deviation between tiles
            "summary": (channel_count, get_summary_size(class_count)),
            "layout": (channel_count, LAYOUT_COMPONENT_COUNT),
        }
        # Statistics and projection matrices. Checkpoints store the name `fitted` and its keys.
        self.fitted = nn.ParameterDict(
            {name: nn.Parameter(torch.ones(shape), requires_grad=False) for name, shape in shapes.items()}
        )

    def _compute_raw_maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self.backbone.network.forward_intermediates(
            self.backbone.standardize_images((images + 1) * 127.5),
            self.stage_indices,
            stop_early=True,
            intermediates_only=True,
        )

    def compute_feature_maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return the standardized feature map of `images` at each of `FEATURE_STRIDES`."""
        means = self.fitted["mean"].split(self.channel_counts)
        scales = self.fitted["scale"].split(self.channel_counts)
        return [
            (raw_map - mean.to(raw_map.dtype)) / scale.to(raw_map.dtype)
            for raw_map, mean, scale in zip(self._compute_raw_maps(images), means, scales, strict=True)
        ]

    def pool_feature_maps(self, feature_maps: list[torch.Tensor]) -> torch.Tensor:
        """Return the mean features at each grid position, divided by their between-tile deviation."""
        pooled = [adaptive_avg_pool2d(feature_map, LAYOUT_GRID_SIZE).float() for feature_map in feature_maps]
        return torch.cat(pooled, dim=1) / self.fitted["spread"]

    def encode_condition(self, pooled: torch.Tensor) -> torch.Tensor:
        """Return each tile's conditioning vector, from the output of `pool_feature_maps`."""
        tile_means = pooled.mean(dim=(2, 3))
        layout = torch.einsum("bchw,ck->bkhw", pooled - tile_means[..., None, None], self.fitted["layout"])
        return torch.cat([tile_means @ self.fitted["summary"], layout.flatten(1)], dim=1)

    def fit_standardization(self, images: torch.Tensor) -> None:
        """Fit each channel's mean and scale to the feature maps of `images`."""
        raw_maps = [raw_map.float() for raw_map in self._compute_raw_maps(images)]
        means = [raw_map.mean(dim=(0, 2, 3)) for raw_map in raw_maps]
        stds = [raw_map.std(dim=(0, 2, 3)) for raw_map in raw_maps]
        scales = [std + 0.1 * std.mean() + 1e-6 for std in stds]
        self.fitted["mean"].copy_(torch.cat(means)[:, None, None])
        self.fitted["scale"].copy_(torch.cat(scales)[:, None, None])

    def fit_projections(self, pooled: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Fit both projections to training tiles' pooled features, and return their conditioning vectors."""
        from sklearn.linear_model import LogisticRegression  # slow to import, and not needed for sampling

        between_tile_std = pooled.mean(dim=(2, 3)).std(dim=0)[:, None, None]
        self.fitted["spread"].copy_(between_tile_std + 0.05 * between_tile_std.mean() + 1e-6)
        pooled = pooled / self.fitted["spread"]
        tile_means = pooled.mean(dim=(2, 3)).cpu()
        residuals = (pooled.cpu() - tile_means[..., None, None]).permute(0, 2, 3, 1).flatten(0, 2)

        # The class explains little of the variance, so the principal components alone would drop it.
        classifier = LogisticRegression(C=0.003, max_iter=1000)
        with threadpool_limits(1, "blas"):
            classifier.fit(tile_means.numpy(), labels.cpu().numpy())
        class_axes = torch.tensor(classifier.coef_[: len(classifier.classes_) - 1].T).float()
        content_axes = _compute_principal_axes(tile_means, CONTENT_COMPONENT_COUNT)
        summary_axes = torch.cat([content_axes, class_axes], dim=1)
        layout_axes = _compute_principal_axes(residuals, LAYOUT_COMPONENT_COUNT)
        self.fitted["summary"].copy_(_scale_to_unit_variance(summary_axes, tile_means))
        self.fitted["layout"].copy_(_scale_to_unit_variance(layout_axes, residuals))
        return self.encode_condition(pooled)


def _compute_principal_axes(features: torch.Tensor, count: int) -> torch.Tensor:
    """Return the `count` leading eigenvectors of the second-moment matrix of `features`, as columns."""
    return torch.linalg.eigh(features.T @ features).eigenvectors[:, -count:]  # type: ignore[no-any-return]


def _scale_to_unit_variance(axes: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Return `axes`, scaled so that the projection of `features` on each has a variance of 1."""
    return axes / ((features @ axes).std(dim=0) + 1e-6)


class ConditionPrior(nn.Module):
    """A Gaussian mixture of conditioning vectors for each class."""

    # Generator files store these names. The first dimension of each buffer is the class.
    weights: torch.Tensor  # of the mixture components
    means: torch.Tensor
    factors: torch.Tensor  # the flattened Cholesky factors of the covariances
    kinship: torch.Tensor  # the patient loadings: see `_estimate_patient_loadings`

    def __init__(self, class_count: int) -> None:
        super().__init__()
        summary_size = get_summary_size(class_count)
        condition_size = summary_size + LAYOUT_COMPONENT_COUNT * LAYOUT_GRID_SIZE**2
        mixture_shape = (class_count, MAX_MIXTURE_COMPONENT_COUNT)
        self.register_buffer("weights", torch.zeros(mixture_shape))
        self.register_buffer("means", torch.zeros(*mixture_shape, condition_size))
        self.register_buffer("factors", torch.zeros(*mixture_shape, condition_size**2))
        self.register_buffer("kinship", torch.zeros(class_count, summary_size))

    def fit(self, conditions: np.ndarray, labels: np.ndarray, origins: np.ndarray) -> None:
        """Fit each class's mixture and patient loadings to the conditioning vectors of training tiles.

        `origins` has each vector's patient index and tile index. A tile may recur in another orientation.
        """
        from sklearn.exceptions import ConvergenceWarning  # slow to import, and not needed for sampling
        from sklearn.mixture import GaussianMixture

        class_count, summary_size = self.kinship.shape
        for label in range(class_count):
            class_conditions = conditions[labels == label]
            patient_indices, tile_indices = origins[labels == label].T
            _, unique_rows = np.unique(tile_indices, return_index=True)
            supported_count = len(unique_rows) // MIN_TILES_PER_COMPONENT
            component_count = int(np.clip(supported_count, 1, MAX_MIXTURE_COMPONENT_COUNT))
            mixture = GaussianMixture(component_count, reg_covar=0.01, max_iter=20, random_state=0)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1):
                mixture.fit(class_conditions)
            factors = np.linalg.cholesky(mixture.covariances_)
            summaries = class_conditions[unique_rows, :summary_size]
            loadings = _estimate_patient_loadings(summaries, patient_indices[unique_rows])
            self.kinship[label] = torch.tensor(loadings)
            self.weights[label, :component_count] = torch.tensor(mixture.weights_).float()
            self.means[label, :component_count] = torch.tensor(mixture.means_).float()
            self.factors[label, :component_count] = torch.tensor(factors).flatten(1)

    def forward(self, labels: torch.Tensor, per_patient: int = 1) -> torch.Tensor:
        """Return a random conditioning vector for each label.

        Every `per_patient` consecutive vectors belong to one synthetic patient and are correlated. The
        marginal distribution of a vector does not depend on `per_patient`.
        """
        if per_patient <= 1:
            return self._sample_marginal(labels)
        patient_latents = self._sample_patient_latents(labels[::per_patient])
        return self._sample_posterior(labels, patient_latents.repeat_interleave(per_patient, 0))

    def _sample_marginal(self, labels: torch.Tensor) -> torch.Tensor:
        """Return an independent sample from each label's mixture."""
        components = torch.multinomial(self.weights[labels], 1)[:, 0]
        return self._transform_noise(labels, components, torch.randn_like(self.means[labels, components]))

    def _sample_patient_latents(self, labels: torch.Tensor) -> torch.Tensor:
        """Return a patient latent for each label: `loadings * summary` of one sample, plus unit noise."""
        summaries = self._sample_marginal(labels)[:, : self.kinship.shape[1]]
        signal = self.kinship[labels] * summaries
        return signal + torch.randn_like(signal)

    def _sample_posterior(self, labels: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
        """Return a sample from each label's mixture, conditioned on its patient latent by Bayes's rule."""
        sample_count, summary_size = latents.shape
        loadings = self.kinship[labels][:, None]
        factors = self.factors[labels].unflatten(2, (self.means.shape[2], -1))

        # Under each component the latent is Gaussian, which gives the posterior over the components.
        latent_means = loadings * self.means[labels][..., :summary_size]
        latent_factors = loadings[..., None] * factors[:, :, :summary_size]
        covariances = latent_factors @ latent_factors.mT + torch.eye(summary_size, device=latents.device)
        latent_distribution = MultivariateNormal(latent_means, covariances, validate_args=False)
        log_likelihoods = latent_distribution.log_prob(latents[:, None])
        components = Categorical(logits=self.weights[labels].log() + log_likelihoods).sample()
        rows = torch.arange(sample_count)
        latent_means = latent_means[rows, components]
        latent_factors = latent_factors[rows, components]
        covariances = covariances[rows, components]

        # Matheron's rule: sample from the prior, then correct by the residual of that sample's latent.
        noise = torch.randn_like(self.means[labels, components])[..., None]
        residuals = (latents - latent_means - torch.randn_like(latents))[..., None] - latent_factors @ noise
        correction = latent_factors.mT @ torch.linalg.solve(covariances, residuals)
        return self._transform_noise(labels, components, (noise + correction)[..., 0])

    def _transform_noise(
        self, labels: torch.Tensor, components: torch.Tensor, noise: torch.Tensor
    ) -> torch.Tensor:
        """Return `mean + factor @ noise` for each label's mixture component."""
        factors = self.factors[labels, components].unflatten(1, (noise.shape[1], -1))
        return self.means[labels, components] + (factors @ noise[..., None])[..., 0]


def _estimate_patient_loadings(summaries: np.ndarray, patient_indices: np.ndarray) -> np.ndarray:
    """Return `sqrt(icc / (1 - icc)) / std` per dimension, where `icc` is the intra-patient correlation."""
    std = summaries.std(axis=0) + 1e-6
    standardized = (summaries - summaries.mean(axis=0)) / std
    by_patient = pd.DataFrame(standardized).groupby(patient_indices)
    # The correlation is the mean product over all ordered pairs of two tiles of one patient.
    pair_count = max((by_patient.size() * (by_patient.size() - 1)).sum(), 1)
    product_sum = (by_patient.sum() ** 2).sum().to_numpy() - (standardized**2).sum(axis=0)
    correlation = (product_sum / pair_count).clip(0, MAX_INTRA_PATIENT_CORRELATION)
    return np.sqrt(correlation / (1 - correlation)) / std
