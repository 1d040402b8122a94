import shutil
import zipfile
from contextlib import closing

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile

from histoslam.config.schema import Tiling
from histoslam.datasets.simulation import write_pyramid
from histoslam.exceptions import InputError
from histoslam.preprocessing import tiling
from histoslam.preprocessing.batch import QC_STATUS_COLORS, render_qc_image
from histoslam.preprocessing.tile_readers import SlideReader
from histoslam.preprocessing.tile_store import TileStore
from histoslam.wsi.discovery import SlideFiles
from histoslam.wsi.reader import DirectReader, Pyramid, UnreadableTileError
from support.images import simulate_tissue, write_image
from support.real_data import REAL_DATA, requires_real_data
from support.slide_files import tile_to_store


def compute_mean_absolute_error(first, second):
    return np.abs(first.astype(int) - second).mean()


@pytest.fixture
def slide(tmp_path):
    """2 × 3 tiles. The second is background, and the last has a green pen mark."""
    image = simulate_tissue(2, 3).copy()
    image[:512, 512:1024] = 245
    image[600:900, 1100:] = image[600:900, 1100:] * (0.2, 0.65, 0.45)
    write_pyramid(tmp_path / "slide.tif", image, 0.5)
    return tmp_path / "slide.tif"


def test_accepted_tiles_match_the_slide_pixels(slide):
    store = tile_to_store(slide, normalize=False)
    corners = store.grid.get_corners(store.grid_indices)
    assert corners.tolist() == [[0, 0], [1024, 0], [0, 512], [512, 512]]
    assert {reason: indices.tolist() for reason, indices in store.rejected.items()} == {"pen": [5]}
    for index, (x, y) in enumerate(corners):
        assert compute_mean_absolute_error(store[index], simulate_tissue(2, 3)[y : y + 512, x : x + 512]) < 4


def test_store_is_a_valid_zip_of_jpegs(slide):
    store = tile_to_store(slide)
    with zipfile.ZipFile(store.path) as archive:
        assert archive.testzip() is None
        assert archive.read("tiles/000002.jpg") == store.read_jpeg(1)


def test_qc_image_frames_tiles_in_the_color_of_their_status(slide):
    store = tile_to_store(slide)
    image, step_px = render_qc_image(store), store.grid.overview_tile_px
    assert tuple(image[2, step_px // 2]) == QC_STATUS_COLORS["kept"]
    assert tuple(image[step_px + 2, 2 * step_px + step_px // 2]) == QC_STATUS_COLORS["pen"]


@pytest.mark.parametrize(("mpp", "levels"), [(0.25, 3), (0.25, 1), (0.125, 3), (1.0, 2)])
def test_any_scan_resolution_gives_the_same_tiles(tmp_path, mpp, levels):
    write_pyramid(
        tmp_path / "a.tif", cv2.resize(simulate_tissue(1, 2), None, fx=0.5 / mpp, fy=0.5 / mpp), mpp, levels
    )
    store = tile_to_store(tmp_path / "a.tif", normalize=False)
    assert (store.grid.get_corners(store.grid_indices) * store.grid.mpp).round().tolist() == [
        [0, 0],
        [256, 0],
    ]
    assert compute_mean_absolute_error(store[1], simulate_tissue(1, 2)[:, 512:]) < 7


def test_max_tiles_takes_a_seeded_random_sample(slide):
    def sample_grid_indices(seed):
        return tile_to_store(slide, seed=seed, max_tiles=2).grid_indices.tolist()

    samples = [sample_grid_indices(seed) for seed in range(8)]
    assert {len(sample) for sample in samples} == {2}
    assert set().union(*samples) == {0, 2, 3, 4}
    assert sample_grid_indices(0) == samples[0]


@pytest.mark.parametrize(
    ("header_mpp", "message"), [(None, "no resolution"), (25400 / 72, "impossible resolution")]
)
def test_missing_or_impossible_resolution_requires_the_fallback(tmp_path, header_mpp, message):
    write_pyramid(tmp_path / "a.tif", simulate_tissue(1, 2), header_mpp)
    with pytest.raises(InputError, match=message):
        tile_to_store(tmp_path / "a.tif")
    assert len(tile_to_store(tmp_path / "a.tif", fallback_mpp=0.5)) == 2


def test_mpp_precedence_is_slide_setting_then_header_then_fallback(slide):
    assert tile_to_store(slide, fallback_mpp=1).grid.side == 512
    assert tile_to_store(slide, mpp=1).grid.side == 256


def test_grid_starts_at_the_scan_bounds_and_unscanned_areas_are_background(tmp_path):
    image, scanned_x_positions = simulate_tissue(1, 4), {256, 512, 1280, 1536}
    blocks = [
        imagecodecs.jpeg8_encode(image[y : y + 256, x : x + 256]) if x in scanned_x_positions else b""
        for y in (0, 256)
        for x in range(0, 2048, 256)
    ]
    options = {"shape": (512, 2048, 3), "dtype": "uint8", "tile": (256, 256), "compression": "jpeg"}
    tifffile.imwrite(tmp_path / "a.tif", iter(blocks), **options)
    store = tile_to_store(tmp_path / "a.tif", mpp=0.5)
    assert store.grid.get_corners(store.grid_indices).tolist() == [[256, 0], [1280, 0]]
    assert store.rejected == {}
    assert store.read_overview()[store.grid.get_overview_slices(1)].mean() > 253


def write_aperio_jpeg(path, image):
    """Write JPEG blocks of 240 px in the RGB color space, as Aperio scanners do."""
    options = {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)}
    tifffile.imwrite(path, image, tile=(240, 240), description="Aperio|MPP = 0.5", metadata=None, **options)


def write_aperio_jpeg2000(path, image):
    options = {"compression": "aperio_jp2000_rgb", "compressionargs": {"level": 40, "codecformat": "j2k"}}
    tifffile.imwrite(path, image, tile=(256, 256), description="Aperio|MPP = 0.5", metadata=None, **options)


@pytest.mark.parametrize(
    "write", [write_aperio_jpeg, write_aperio_jpeg2000, lambda path, image: write_pyramid(path, image, 0.5)]
)
def test_direct_reader_is_used_and_matches_openslide(tmp_path, write):
    write(tmp_path / "a.tif", simulate_tissue(2, 3))
    reader = SlideReader(tmp_path / "a.tif", Tiling(), None, None)
    for grid_index, corner in enumerate(reader.grid.get_corners(np.arange(6)).tolist()):
        expected = openslide.OpenSlide(tmp_path / "a.tif").read_region(corner, 0, (512, 512)).convert("RGB")
        assert np.array_equal(reader.read_tile(grid_index), expected)
    assert reader.pyramid.is_direct_reader_verified


def test_direct_reader_is_disabled_if_it_differs_from_openslide(slide, monkeypatch):
    expected, region = tile_to_store(slide).read_jpeg(0), DirectReader.read_region
    monkeypatch.setattr(DirectReader, "read_region", lambda *arguments: region(*arguments)[..., ::-1])
    assert tile_to_store(slide).read_jpeg(0) == expected


def fill_blocks_with_zeros(path, blocks):
    with tifffile.TiffFile(path) as tiff:
        offsets = tiff.pages[0].dataoffsets
    with path.open("r+b") as file:
        for block in blocks:
            file.seek(offsets[block])
            file.write(bytes(700))


def test_corrupt_tile_does_not_affect_the_other_tiles(slide):
    intact_store = tile_to_store(slide)
    fill_blocks_with_zeros(slide, [0])
    store = tile_to_store(slide)
    assert store.rejected["unreadable"].tolist() == [0]
    assert [store.read_jpeg(index) for index in range(len(store))] == [
        intact_store.read_jpeg(index) for index in (1, 2, 3)
    ]


@pytest.mark.parametrize("write", [write_aperio_jpeg, write_aperio_jpeg2000])
def test_direct_reader_handles_corruption_as_openslide_does(tmp_path, write):
    path, rng, failure_count = tmp_path / "a.tif", np.random.default_rng(0), 0
    write(path, simulate_tissue(1, 2))
    content = path.read_bytes()
    with tifffile.TiffFile(path) as tiff:
        start, length = tiff.pages[0].dataoffsets[3], tiff.pages[0].databytecounts[3]
    for _ in range(40):
        offset = start + int(length ** rng.random())  # log-uniform, to hit the block's header often
        replacement = rng.bytes(4) if rng.random() < 0.5 else bytes(start + length - offset)
        path.write_bytes(content[:offset] + replacement + content[offset + len(replacement) :])
        with closing(Pyramid(path)) as pyramid, openslide.OpenSlide(path) as reference:
            pyramid.read_region(0, 0, 200, 200, 1)
            assert pyramid.is_direct_reader_verified
            try:
                expected = reference.read_region((720, 0), 0, (240, 240)).convert("RGB")
            except openslide.OpenSlideError:
                failure_count += 1
                with pytest.raises(UnreadableTileError):
                    pyramid.read_region(720, 0, 240, 240, 1)
            else:
                assert np.array_equal(pyramid.read_region(720, 0, 240, 240, 1), expected)
    assert 0 < failure_count < 40


def test_downsampled_image_masks_only_corrupt_blocks(slide, monkeypatch):
    monkeypatch.setattr("histoslam.wsi.reader.BLOCK_PX", 256)
    fill_blocks_with_zeros(slide, [0])
    image = Pyramid(slide).read_grid_image(0, 0, 256, 256, tile_size_px=2, output_tile_px=1, downsample=2)
    assert image[:128, :128].std() == 0
    assert (
        compute_mean_absolute_error(image[128:], cv2.resize(simulate_tissue(2, 3)[256:512, :512], (256, 128)))
        < 5
    )


def test_a_damaged_slide_fails_and_leaves_no_store(slide):
    fill_blocks_with_zeros(slide, range(12, 24))
    with pytest.raises(InputError, match="damaged"):
        tile_to_store(slide)
    assert list(slide.parent.iterdir()) == [slide]


def test_precut_tiles_keep_their_positions_and_bytes(tmp_path):
    names = ("s_(1101,2202).jpg", "s_(2202,2202).jpg", "s_(4404,3303).jpg")
    for seed, name in enumerate(names):
        write_image(tmp_path / name, simulate_tissue(seed=seed))
    job = tiling.TilingJob(SlideFiles(tmp_path, "s", names), "", Tiling(), 0, precut=True, normalized=True)
    tiling.tile_slide(job, tmp_path / "s.zip")
    store = TileStore(tmp_path / "s.zip")
    assert store.grid.get_corners(store.grid_indices).tolist() == [[1101, 2202], [2202, 2202], [4404, 3303]]
    assert [store.read_jpeg(index) for index in range(3)] == [
        (tmp_path / name).read_bytes() for name in names
    ]


def test_tile_statistics_match_the_values_of_this_version(tmp_path):
    """A deliberate change requires a new tiling.VERSION, which invalidates cached tiles."""
    y, x = np.mgrid[:512, :1024]
    concentrations = np.dstack(
        [(np.sin(x / 5) * np.sin(y / 7) > 0.4) * 1.2 + 0.2, 0.7 + 0.4 * np.sin((x + y) / 23)]
    )
    image = 245 * np.exp(-concentrations @ np.array([(0.65, 0.7, 0.29), (0.15, 0.92, 0.3)]))
    write_pyramid(tmp_path / "a.tif", image.astype(np.uint8), 0.5)
    tile = tile_to_store(tmp_path / "a.tif")[1]
    expected = {1: [186.25, 123.76, 171.62, 48.52]}
    assert [*tile.mean(axis=(0, 1)), tile.std()] == pytest.approx(expected[tiling.VERSION], abs=0.3)


@requires_real_data
def test_real_aperio_slide_is_decoded_as_rgb(tmp_path):
    cmu_path, _ = sorted((REAL_DATA / "slides").iterdir())
    store = tile_to_store(tmp_path / shutil.copy(cmu_path, tmp_path), normalize=False)
    red, green, _ = store[len(store) - 1].mean(axis=(0, 1))
    assert store.grid.side == 513
    assert red > green + 15  # pink, which it is not if decoded as YCbCr


@requires_real_data
def test_real_slide_without_a_resolution_requires_the_fallback(tmp_path):
    _, tcga_path = sorted((REAL_DATA / "slides").iterdir())
    path = tmp_path / shutil.copy(tcga_path, tmp_path)
    with pytest.raises(InputError, match="no resolution"):
        tile_to_store(path)
    assert len(tile_to_store(path, fallback_mpp=0.5)) > 30


@requires_real_data
@pytest.mark.parametrize("index", [0, 1])
def test_direct_reader_matches_openslide_on_real_slides(index):
    path = sorted((REAL_DATA / "slides").iterdir())[index]
    expected = openslide.OpenSlide(path).read_region((900, 900), 0, (1000, 1000)).convert("RGB")
    assert np.array_equal(DirectReader(path).read_region(900, 900, 1000, 1000), expected)


@pytest.fixture
def unevenly_stained_slide(tmp_path):
    """The same tile twice, the second time paler."""
    pale_tile = (255 * (simulate_tissue() / 255) ** 0.6).astype(np.uint8)
    write_pyramid(tmp_path / "a.tif", np.hstack([simulate_tissue(), pale_tile]), 0.5)
    return tmp_path / "a.tif"


def test_only_a_stain_fit_per_slide_preserves_differences_between_tiles(unevenly_stained_slide):
    per_tile = tile_to_store(unevenly_stained_slide, stain_fit="tile")
    per_slide = tile_to_store(unevenly_stained_slide, stain_fit="slide")
    assert abs(per_tile[1].mean() - per_tile[0].mean()) < 5
    assert per_slide[1].mean() - per_slide[0].mean() > 20


def test_stain_fit_per_slide_does_not_depend_on_max_tiles(unevenly_stained_slide):
    full_store = tile_to_store(unevenly_stained_slide, stain_fit="slide")
    capped_store = tile_to_store(unevenly_stained_slide, stain_fit="slide", max_tiles=1)
    assert capped_store.read_jpeg(0) == full_store.read_jpeg(capped_store.grid_indices[0])


def test_downscaled_decoding_approximates_area_interpolation(tmp_path):
    write_pyramid(tmp_path / "a.tif", simulate_tissue(), 0.5)
    store = tile_to_store(tmp_path / "a.tif")
    for size_px in (64, 224, 512):
        expected = cv2.resize(store[0], (size_px, size_px), interpolation=cv2.INTER_AREA)
        assert np.abs(store.read_resized(0, size_px) - expected.astype(float)).mean() < 3
