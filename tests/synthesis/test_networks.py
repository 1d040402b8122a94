"""The networks, losses and prior of both GAN architectures."""

import numpy as np
import pytest
import torch

from histoslam.config.schema import DefaultGenerator, PaperGenerator
from histoslam.features.factory import load_pretrained_backbone
from histoslam.synthesis import dcgan
from histoslam.synthesis.conditioning import ConditionPrior
from histoslam.synthesis.projected_gan import DefaultGan


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize(
    ("size_px", "expected_generator_count", "expected_discriminator_count"),
    [
        (64, 9_245_847, 4_527_141),
        (128, 19_084_183, 9_250_981),
        (256, 23_181_335, 18_312_869),
        (512, 50_025_367, 32_027_429),
    ],
)
def test_paper_networks_have_the_authors_shapes_and_parameter_counts(
    size_px, expected_generator_count, expected_discriminator_count
):
    with torch.device("meta"):
        generator = dcgan.PaperGeneratorNetwork(2, size_px)
        discriminator = dcgan.PaperDiscriminatorNetwork(2, size_px)
        labels = torch.zeros(2, dtype=int)
        images = generator(labels)
        logits = discriminator(images, labels)
    assert images.shape == (2, 3, size_px, size_px)
    assert logits.shape == (2,)
    assert count_parameters(generator) == expected_generator_count
    assert count_parameters(discriminator) == expected_discriminator_count


@pytest.mark.parametrize("size_px", [128, 512])
def test_default_gan_updates_its_generator_on_large_images_of_three_classes(encoder_weights, size_px):
    backbone = load_pretrained_backbone("test_resnet", size_px, weights_path=encoder_weights)
    gan = DefaultGan(3, size_px, DefaultGenerator(width=4), backbone)
    initial_weight = gan.sampler.generator.last.weight.clone()
    losses = gan.step(torch.rand(2, 3, size_px, size_px), torch.arange(2), torch.tensor(1), torch.enable_grad)
    assert losses.isfinite().all()
    assert not torch.equal(gan.sampler.generator.last.weight, initial_weight)


class ConstantDiscriminator(torch.nn.Linear):
    """Returns a logit of 20 for every image, with a zero gradient for its bias and its input."""

    def forward(self, images, labels):
        return self.bias * 0 + images.mean(dim=(1, 2, 3)) * 0 + 20


def test_paper_loss_flips_4_of_32_real_labels():
    gan = dcgan.PaperGan(2, 64, PaperGenerator(), torch.device("cpu"))
    gan.discriminator = ConstantDiscriminator(1, 1)
    losses = gan.step(torch.zeros(32, 3, 64, 64), torch.zeros(32, dtype=int), 1, torch.enable_grad)
    generator_loss, discriminator_loss = losses.tolist()
    assert generator_loss == pytest.approx(0, abs=1e-4)
    assert discriminator_loss == pytest.approx(20 * 4 / 32 + 20, abs=1e-4)


def test_prior_reproduces_the_intra_patient_correlation_and_the_variance():
    prior = ConditionPrior(2)
    rng = np.random.default_rng(0)
    patients = np.arange(1600) // 8
    vectors = rng.normal(size=(1600, prior.means.shape[-1]))
    vectors[:, 0] += 2 * rng.normal(size=200)[patients]  # an intra-patient correlation of 4 / (4 + 1)
    prior.fit(vectors, patients % 2, np.c_[patients, np.arange(1600)])
    torch.manual_seed(0)
    samples = prior(torch.zeros(2000, dtype=int), per_patient=2).numpy()
    assert np.corrcoef(samples[::2, 0], samples[1::2, 0])[0, 1] == pytest.approx(0.8, abs=0.15)
    assert np.corrcoef(samples[::2, 5], samples[1::2, 5])[0, 1] == pytest.approx(0, abs=0.15)
    assert samples[:, 0].var() == pytest.approx(vectors[patients % 2 == 0, 0].var(), rel=0.2)
