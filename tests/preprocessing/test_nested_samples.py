"""Changing `max_tiles` reads and embeds only new tiles, and gives the result of an uncached run."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoslam.features import backbones
from histoslam.preprocessing.tile_readers import PrecutReader, SlideReader
from histoslam.preprocessing.tile_store import TileStore
from histoslam.wsi.grid import Grid, sample_stratified_order
from support.images import simulate_tissue, write_image
from support.slide_files import write_svs
from support.studies import MSI_TARGET, preprocess_study

PATIENT_COUNT, TILE_COUNT = 6, 24


@pytest.fixture(scope="module", params=["slides", "tiles"])
def cohort(request, tmp_path_factory):
    """A section of study.toml. Each slide has 4 × 6 tiles, of which one row is rejected as flat."""
    directory, rows = tmp_path_factory.mktemp("cohort"), ["PATIENT,FILENAME,MSI"]
    for index in range(PATIENT_COUNT):
        rows.append(f"p{index},p{index},{'MSI' if index % 2 else 'MSS'}")
        image = np.roll(simulate_tissue(2, 3), 40 * index, axis=1)
        image[256:512] = (200, 120, 170)
        if request.param == "slides":
            write_svs(directory / f"in/p{index}.svs", image, mpp=1)
            continue
        for y, x in 256 * np.array(list(np.ndindex(4, 6))):
            write_image(directory / f"in/p{index}/p{index}_({x},{y}).jpg", image[y : y + 256, x : x + 256])
    table_path = directory / "t.csv"
    table_path.write_text("\n".join(rows))
    tables = f"slide_table = '{table_path}'\nclinical_table = '{table_path}'"
    return f"[cohorts.a]\n{request.param} = '{directory / 'in'}'\n{tables}"


@pytest.fixture
def preprocess(cohort, tmp_path, training_config):
    """A function that preprocesses `cohort`. Calls with the same `directory_name` share their caches."""

    def preprocess_with_limit(max_tiles, directory_name="cached"):
        directory = tmp_path / directory_name
        directory.mkdir(exist_ok=True)
        tiling = f"[tiling]\ntile_px = 128\nmax_tiles = {max_tiles}"
        return preprocess_study(directory, cohort, MSI_TARGET, tiling, training_config)

    return preprocess_with_limit


@pytest.fixture
def tile_counts(monkeypatch):
    """The numbers of tiles that have been read and embedded."""
    counts = {"read": 0, "embedded": 0}

    def wrap_with_counter(function, name, count_tiles):
        def count_and_call(first_argument, tiles, *arguments):
            counts[name] += count_tiles(tiles)
            return function(first_argument, tiles, *arguments)

        return count_and_call

    for reader in (SlideReader, PrecutReader):
        monkeypatch.setattr(reader, "read_tile", wrap_with_counter(reader.read_tile, "read", lambda _: 1))
    monkeypatch.setattr(
        backbones,
        "compute_features",
        wrap_with_counter(backbones.compute_features, "embedded", len),
    )
    return counts


class Outputs(NamedTuple):
    slides: dict
    digests: list
    jpegs: list
    features: np.ndarray


def embed_and_read_outputs(study):
    bags = study.bags("msi")
    stores = [TileStore(study.paths.get_store_path(name)) for name in bags.slides.store]
    return Outputs(
        slides=study.slides.drop(columns="mpp").to_dict(),
        digests=[store.digest for store in stores],
        jpegs=[[store.read_jpeg(index) for index in range(len(store))] for store in stores],
        features=bags.tiles.features(bags.encoder),
    )


def assert_outputs_equal(actual, expected):
    assert actual.slides == expected.slides
    assert actual.digests == expected.digests
    assert actual.jpegs == expected.jpegs
    np.testing.assert_allclose(actual.features, expected.features, atol=2e-3, rtol=2e-3)


def count_sampled_tiles(study):
    return (TILE_COUNT - study.slides.n_not_sampled).sum()


def test_raising_max_tiles_processes_only_the_new_tiles(preprocess, tile_counts):
    small_study = preprocess(4)
    initial_count = count_sampled_tiles(small_study)
    embed_and_read_outputs(small_study)
    tile_counts.update(read=0, embedded=0)
    study = preprocess(11)
    outputs = embed_and_read_outputs(study)
    assert tile_counts["read"] == count_sampled_tiles(study) - initial_count
    assert tile_counts["embedded"] == PATIENT_COUNT * 7
    assert study.slides.n_flat.sum() > 0
    assert_outputs_equal(outputs, embed_and_read_outputs(preprocess(11, "uncached")))


def test_lowering_max_tiles_processes_and_copies_no_tile(preprocess, tile_counts):
    embed_and_read_outputs(preprocess(100))
    tile_counts.update(read=0, embedded=0)
    study = preprocess(5)
    outputs = embed_and_read_outputs(study)
    assert tile_counts == {"read": 0, "embedded": 0}
    for name in study.slides.store:
        assert b"tiles/" not in study.paths.get_store_path(name).read_bytes()
    assert_outputs_equal(outputs, embed_and_read_outputs(preprocess(5, "uncached")))


def test_store_is_rebuilt_after_its_parent_is_deleted(preprocess):
    large_study = preprocess(100)
    parent_path = large_study.paths.get_store_path(large_study.slides.store[0])
    study = preprocess(5)
    expected_digest = TileStore(study.paths.get_store_path(study.slides.store[0])).digest
    parent_path.unlink()
    assert not study.stage("preprocess").is_current
    study.preprocess()
    assert TileStore(study.paths.get_store_path(study.slides.store[0])).digest == expected_digest


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 99))
def test_sampling_order_is_a_permutation(column_count, row_count, seed):
    rng = np.random.default_rng(seed)
    grid_indices = np.flatnonzero(rng.random(column_count * row_count) < 0.6)
    assert (
        sorted(sample_stratified_order(Grid(column_count, row_count), grid_indices, rng))
        == grid_indices.tolist()
    )


@pytest.fixture(scope="module")
def samples():
    """The first 16 indices in the sampling order of a 16 × 16 grid, for 800 seeds."""
    return [
        sample_stratified_order(Grid(16, 16), np.arange(256), np.random.default_rng(seed))[:16]
        for seed in range(800)
    ]


def test_sample_is_spatially_stratified(samples):
    block_counts = {len({(index // 64, index % 16 // 4) for index in sample}) for sample in samples}
    assert block_counts == {16}


def test_sample_has_uniform_inclusion_probabilities(samples):
    counts = np.bincount(np.concatenate(samples), minlength=256)  # the expectation is 50
    assert counts.min() > 25
    assert counts.max() < 80
