"""A model directory is untrusted input: it may describe only the weights that it contains."""

import hashlib
import json
import shutil

import pytest
import safetensors.torch

from histoslam.exceptions import InputError
from histoslam.synthesis.generators import load_generator

FORBIDDEN_PATH = "forbidden"  # relative to the test's working directory


def copy_with_changes(model, destination, *, metadata=(), encoder=(), architecture_config=None):
    """Copy `model`, apply the changes, and update the encoder's digest to match."""
    shutil.copytree(model, destination)
    weights_path, metadata_path = destination / "encoder.safetensors", destination / "model.json"
    if architecture_config:
        tensors = safetensors.torch.load_file(weights_path)
        weights_path.write_bytes(
            safetensors.torch.save(tensors, {"blueprint": json.dumps(architecture_config)})
        )
    stored = json.loads(metadata_path.read_text())
    stored["encoder"] |= {"digest": hashlib.sha256(weights_path.read_bytes()).hexdigest()} | dict(encoder)
    metadata_path.write_text(json.dumps(stored | dict(metadata)))
    return destination


INVALID_CHANGES = {
    "download": (
        {"architecture_config": {"timm_options": {"pretrained": True, "cache_dir": FORBIDDEN_PATH}}},
        "'pretrained' is not allowed",
    ),
    "checkpoint_path": (
        {"architecture_config": {"timm_options": {"checkpoint_path": FORBIDDEN_PATH}}},
        "'checkpoint_path' is not allowed",
    ),
    "local_encoder_name": ({"encoder": {"name": f"local-dir:{FORBIDDEN_PATH}"}}, "not one of timm's own"),
    "local_architecture": (
        {"architecture_config": {"timm": f"local-dir:{FORBIDDEN_PATH}"}},
        "not one of timm's own",
    ),
    "timm_wrapper": (
        {"architecture_config": {"transformers": {"model_type": "timm_wrapper"}}},
        "not supported",
    ),
    "excessive_depth": (
        {"architecture_config": {"timm": "test_vit", "timm_options": {"depth": 10**6}}},
        "'depth' has a value",
    ),
    "excessive_width": (
        {"architecture_config": {"timm": "test_vit", "timm_options": {"embed_dim": 60_000}}},
        "not those of the network",
    ),
    "excessive_input_size": ({"encoder": {"input_px": 10**6}}, "input_px"),
    "wrong_classes": ({"metadata": {"classes": ["a", "b"]}}, "does not fit"),
    "missing_threshold": ({"metadata": {"threshold": {}}}, "no threshold"),
}


@pytest.mark.parametrize(("changes", "expected_error"), INVALID_CHANGES.values(), ids=INVALID_CHANGES)
def test_model_with_invalid_metadata_is_refused(
    predict_slides, slide_model, new_slides, tmp_path, monkeypatch, changes, expected_error
):
    monkeypatch.chdir(tmp_path)
    model = copy_with_changes(slide_model, tmp_path / "untrusted", **changes)
    assert expected_error in predict_slides(new_slides / "tumor.svs", model=model, expected_status=1).output
    assert not (tmp_path / FORBIDDEN_PATH).exists()


def test_model_with_a_symlink_out_of_its_directory_is_refused(
    predict_slides, slide_model, new_slides, tmp_path
):
    model = shutil.copytree(slide_model, tmp_path / "untrusted")
    (model / "head.safetensors").unlink()
    (model / "head.safetensors").symlink_to(slide_model / "head.safetensors")
    assert "outside its directory" in predict_slides(new_slides, model=model, expected_status=1).output


def test_generator_with_excessive_width_is_refused(tmp_path):
    (tmp_path / "generator.safetensors").touch()
    metadata = {
        "format": 1,
        "architecture": "default",
        "image_px": 64,
        "classes": ["a", "b"],
        "width": 10**5,
        "digest": hashlib.sha256().hexdigest(),
    }
    (tmp_path / "generator.json").write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=r"not a valid generator \(.*width"):
        load_generator(tmp_path)
