"""The names that 0.5.0 gave its caches. If one changes, users recompute that cache after an upgrade."""

import shutil

import pytest

import histoslam as hs
from histoslam.cohort.locations import get_simulated_directory
from histoslam.pipeline.bags import load_study_encoder
from histoslam.preprocessing.batch import build_tiling_jobs
from released.storage import restore_directory

SLIDES = '[cohorts.simulated]\nslides = "slides"\n'
TILES = '[cohorts.simulated]\ntiles = "tiles"\n'
FEATURES = '[cohorts.simulated]\nfeatures = "features"\n'


def open_study(directory, text):
    (directory / "study.toml").write_text(f"{text}\n[run]\nworkers = 1\n")
    return hs.open_study(directory)


def list_cache(study, name):
    return sorted(path.name for path in (study.paths.derived / name).iterdir())


def get_tiling_job(study, slide):
    return build_tiling_jobs(study.inventory)["simulated", slide]


@pytest.mark.parametrize(
    ("text", "slide", "expected"),
    [
        pytest.param(SLIDES, "simulated-tumor", "cd2fd1dd746dcf6c2181067e", id="defaults"),
        pytest.param(f"seed = 1\n{SLIDES}", "simulated-tumor", "f43dd4e3c82e3c479fba2163", id="seed"),
        pytest.param(
            SLIDES + '[tiling]\nstain_fit = "slide"',
            "simulated-tumor",
            "5ea7d490dfca5933d38e7a73",
            id="stain_fit",
        ),
        pytest.param(
            SLIDES + "slide_mpp = { simulated-tumor = 0.6 }",
            "simulated-tumor",
            "c705352966ec10c1cf65b2f1",
            id="mpp",
        ),
        pytest.param(
            SLIDES + 'outlines = "outlines"', "simulated-tumor", "794e1a6f42adc16a8c618bbb", id="outline"
        ),
        pytest.param(
            TILES + "normalized = true\ntile_um = 64", "p01", "c22ad5cd4b1db2dd496ae7b3", id="tiles"
        ),
        pytest.param(
            FEATURES + 'encoder = "simulated"\nmpp = 0.5',
            "simulated",
            "4ddf97b7902499a1c48cebff",
            id="features",
        ),
    ],
)
def test_tile_store_key(study_directory, text, slide, expected):
    assert get_tiling_job(open_study(study_directory, text), slide).key == expected


def test_tile_store_group_key(study_directory):
    """Stores that differ only in `max_tiles` share it, and reuse each other's tiles and features."""
    assert (
        get_tiling_job(open_study(study_directory, SLIDES), "simulated-tumor").group_key
        == "0d3b973406d70dc7f5664adb"
    )


def test_scan_digests(study_directory):
    assert open_study(study_directory, SLIDES).inventory.slides.scan.tolist() == [
        "cfc06887b6ff14ef99a69d95",
        "f2986e8b4e1a3543ba607dd8",
        "e6cf55c41129f63726693662",
    ]


def test_preprocess_key_with_excluded_slides(study_directory):
    """It covers each `reason`: excluded by name, filtered out, not in the slide table, and without a file."""
    shutil.rmtree(study_directory / "tiles/p12")
    rows = [f"p{index:02},p{index:02}" for index in range(2, 13)]
    (study_directory / "listed.csv").write_text("\n".join(["PATIENT,FILENAME", *rows]))
    text = (
        TILES + 'slide_table = "listed.csv"\nclinical_table = "clinical.csv"\nexclude = { p02 = "folded" }\n'
    )
    text += 'include = { HOSPITAL = ["north", "south", "east", "west", "coast"] }'
    assert open_study(study_directory, text).stage("preprocess").key == "ce81b13ef05aa1a2906181f5"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        pytest.param("{}", "a-94b592fb", id="defaults"),
        pytest.param('{ patients = 70, lab = "b", hospitals = 6 }', "a-7b252e75", id="hospitals"),
    ],
)
def test_simulated_directory_name(tmp_path, settings, expected):
    assert (
        get_simulated_directory(open_study(tmp_path, f"[cohorts.a]\nsimulated = {settings}"), "a").name
        == expected
    )


def test_encoder_weights_key(tile_study):
    assert tile_study.bags("msi").encoder.weights.name == "427e3012646d982b7e43758c.safetensors"


def test_feature_cache_key(tile_study):
    bags = tile_study.bags("msi")
    bags.tiles[:1].features(bags.encoder)
    assert "c522bddb4b2fb10906745789" in list_cache(tile_study, "features")


def test_name_of_the_encoder_in_exported_features(tile_study):
    """A model accepts only feature files that carry this name."""
    assert tile_study.bags("msi").encoder.extractor_name == "histoslam_test_efficientnet_c522bddb4b2f"


def test_imported_features_key(study_directory):
    """It is computed from the fields of `FeatureKind`, as they are read from a store's `index.json`."""
    shutil.copy(study_directory / "features.toml", study_directory / "study.toml")
    study = hs.open_study(study_directory)
    assert load_study_encoder(study, study.preprocess()).digest == "e6702c0d9cb7819d89907f15"


def test_finetuned_model_key(tile_study):
    bags = tile_study.bags("msi").split(1)[0]
    hs.finetuned(bags, bags.classes)
    assert "b13a2a4ab869a0d547270707" in list_cache(tile_study, "models")


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("default", "5d6b2be99623f81f08bb142b"), ("paper", "53a3715eb57f68587651b20e")],
)
def test_generator_key(tile_study, architecture, expected):
    plan = tile_study.synthesis("msi")
    [recipe] = [recipe for recipe in plan.recipes if recipe.architecture == architecture]
    assert plan.compute_generator_key(recipe) == expected


def test_synthetic_tile_store_keys(tile_study, tmp_path, monkeypatch):
    """Each also seeds the sampling of its tiles."""
    generator = hs.load_generator(restore_directory("0.5.0/generators/default", tmp_path))
    monkeypatch.setattr("histoslam.synthesis.generators.TILES_PER_STORE", 1)
    assert generator.generate_tiles(tile_study, 1).table.store.tolist() == [
        "f6dd2caf70be9dfc89e42fc4",
        "8a4dd99a1e2da1e5944b3bd7",
        "cdb1a8e11d65f42640980514",
    ]
