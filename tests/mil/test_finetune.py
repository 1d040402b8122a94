"""Fine-tuning, and loading the pretrained networks that it starts from."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torchvision import transforms

from histoslam.exceptions import InputError
from histoslam.features import backbones, factory
from histoslam.features.encoder import load_pretrained_encoder
from histoslam.metrics.roc import compute_auroc
from histoslam.mil import finetune
from histoslam.mil.methods import standard_methods
from histoslam.preprocessing.tile_store import apply_orientation
from histoslam.utils import devices
from support.images import write_image
from support.studies import MSI_TARGET, preprocess_study, write_study
from support.tile_cohorts import write_tile_cohort

LABELS = ["MSI", "MSS"] * 6


def test_finetuning_trains_only_the_last_layers_of_shufflenet(tmp_path):
    """The classes are horizontal and vertical stripes, which are invariant to flips."""
    cohort = write_tile_cohort(tmp_path, "a", LABELS * 4, normal_every=0)
    rng = np.random.default_rng(0)
    for path in sorted((tmp_path / "a").glob("*/*.jpg")):
        stripes = 128 + 70 * np.sin(np.arange(32) + rng.uniform(0, 7))[:, None, None]
        tile = np.clip(rng.normal(stripes, 5, (32, 32, 3)), 0, 255).astype(np.uint8)
        write_image(path, tile.swapaxes(0, 1) if int(path.name[1:3]) % 2 else tile)
    torch.manual_seed(0)
    initial_state = torchvision.models.shufflenet_v2_x1_0().state_dict()
    torch.save(initial_state, tmp_path / "initial.pth")
    training = "[training]\nrecipe = 'finetune'\nweights = 'initial.pth'\ninput_px = 32\n"
    training += "[training.finetune]\nsteps = 110\nbatch_size = 16\nlearning_rate = 1e-3"
    train, test = preprocess_study(tmp_path, cohort, MSI_TARGET, training).bags("msi").split(1)

    model = standard_methods(train)["sota"].fit(train)
    assert compute_auroc(np.repeat(test.slides["class"] == "MSI", 4), model.probabilities(test)[:, 0]) > 0.95
    trained_state = safetensors.torch.load_file(model.network.encoder.weights)
    assert torch.equal(trained_state["network.conv1.0.weight"], initial_state["conv1.0.weight"])
    assert not torch.equal(trained_state["network.conv5.0.weight"], initial_state["conv5.0.weight"])


def test_early_stopping_validates_on_held_out_patients(tmp_path, training_config, monkeypatch, capsys):
    identical_colors = dict.fromkeys(LABELS, (150, 90, 150))  # without a signal, training can only overfit
    cohort = write_tile_cohort(tmp_path, "a", LABELS, normal_every=0, colors=identical_colors)
    training = training_config + "recipe = 'finetune'\n[training.finetune]\n"
    training += "epochs = 60\nbatch_size = 8\nlearning_rate = 0.01\nvalidation_share = 0.3"
    bags = preprocess_study(tmp_path, cohort, MSI_TARGET, training).bags("msi")
    stores_by_call = []
    read_batches = finetune.read_batches

    def record_and_read(batches, *options):
        batches = list(batches)
        stores_by_call.append({path for batch in batches for path, _ in batch})
        return read_batches(batches, *options)

    monkeypatch.setattr(finetune, "read_batches", record_and_read)
    standard_methods(bags)["sota"].fit(bags)
    training_stores, validation_stores, *_ = stores_by_call
    assert len(training_stores) == 8
    assert len(validation_stores) == 4
    assert training_stores.isdisjoint(validation_stores)
    assert "Stopped early" in capsys.readouterr().out


def test_finetuning_is_deterministic(tmp_path_factory, training_config):
    def train_and_hash_weights():
        directory = tmp_path_factory.mktemp("run")
        cohort = write_tile_cohort(directory, "a", LABELS)
        training = training_config + "recipe = 'finetune'\nfinetune = { steps = 3 }"
        bags = preprocess_study(directory, cohort, MSI_TARGET, training).bags("msi")
        return standard_methods(bags)["slam"].fit(bags).network.encoder.digest

    assert train_and_hash_weights() == train_and_hash_weights()


@pytest.mark.parametrize("seed", range(10))
def test_validation_split_leaves_each_class_a_training_patient(seed):
    tiles = pd.DataFrame({"patient": list("abca"), "class": ["x", "x", "x", "normal"]})
    is_validation = finetune.select_validation_tiles(tiles, 0.5, np.random.default_rng(seed))
    assert is_validation.tolist() == [False, True, True, False]


def test_eight_orientations_are_distinct_and_start_with_the_four_flips():
    image = np.arange(4, dtype=np.uint8).reshape(2, 2)
    views = [tuple(apply_orientation(image, orientation).ravel()) for orientation in range(8)]
    assert set(views[:4]) == {(0, 1, 2, 3), (1, 0, 3, 2), (2, 3, 0, 1), (3, 2, 1, 0)}
    assert len(set(views)) == 8


def test_failed_weight_download_is_an_error(monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", raise_network_error)
    with pytest.raises(InputError, match=r"could not be loaded.*`weights`"):
        factory.load_pretrained_backbone("shufflenet_v2_x1_0", 224)


@pytest.mark.parametrize("name", ["shufflenet_v2_x1_0", "test_efficientnet"])
def test_weights_of_another_architecture_are_rejected(encoder_weights, name):
    with pytest.raises(InputError, match=f"not the weights of {name}"):
        factory.load_pretrained_backbone(name, 224, weights_path=encoder_weights)


def test_misspelled_encoder_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean"):
        factory.load_pretrained_backbone("shuflenet_v2_x1_0", 224)


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_device_prefers_cuda_then_mps(monkeypatch, has_cuda, has_mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    assert devices.choose_device("auto").type == expected


def test_features_match_timm_on_standardized_tiles(encoder_weights):
    """A deliberate change to the features requires a new VERSION."""
    tiles = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    network = timm.create_model("test_resnet", checkpoint_path=encoder_weights).eval()
    normalize = transforms.Normalize(network.default_cfg["mean"], network.default_cfg["std"])
    images = torch.stack([normalize(transforms.ToTensor()(tile)) for tile in tiles])
    expected = network.forward_features(images).mean(dim=(2, 3)).detach()
    backbone = factory.load_pretrained_backbone("test_resnet", 32, weights_path=encoder_weights).eval()
    np.testing.assert_allclose(backbones.compute_features(backbone, tiles, "float32"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"), [("test_resnet", "bfloat16"), ("test_efficientnet", "float32")]
)
def test_auto_precision_avoids_bfloat16_for_depthwise_networks(tmp_path, monkeypatch, name, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    safetensors.torch.save_file(timm.create_model(name).state_dict(), tmp_path / "w.safetensors")
    training = f"[training]\nencoder = '{name}'\nweights = 'w.safetensors'\ninput_px = 32"
    study = write_study(tmp_path, "[cohorts.a]\nsimulated = {}", training, "[run]\ndevice = 'cpu'")
    assert load_pretrained_encoder(study, study.settings.training).precision == expected
