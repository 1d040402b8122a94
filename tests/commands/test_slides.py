"""Slide formats, stains and annotations, through the goal `preprocess` and `histoslam check`.

The slides are simulated, except in the test that requires real data.
"""

import io
import json
import os
import shutil
import zipfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import openslide
import pandas as pd
import pytest
import tifffile
from PIL import Image

from support.annotations import make_polygon_feature, make_rectangle
from support.cli import run_cli
from support.executors import execute_stub, run_goal
from support.images import simulate_tissue, write_image
from support.real_data import REAL_DATA, requires_real_data
from support.slide_files import write_dicom, write_mrxs, write_svs
from support.studies import write_study

HEMATOXYLIN, EOSIN = (0.60, 0.73, 0.33), (0.13, 0.90, 0.42)
COUNTERSTAIN, DAB = (0.65, 0.70, 0.29), (0.27, 0.57, 0.78)
SETTINGS = "[tiling]\ntile_px = 128\n[run]\nworkers = 1\nmax_failed_share = 1\n"
COHORT = '[cohorts.a]\nslides = "in"\n'


class PreprocessingResult(NamedTuple):
    directory: Path
    slides: pd.DataFrame
    output: str

    def read_store_member(self, slide, member):
        with zipfile.ZipFile(self.directory / f"derived/tiles/{self.slides.store[slide]}.zip") as store:
            return store.read(member)


def preprocess(directory, *sections):
    study = write_study(directory, *sections)
    with redirect_stdout(io.StringIO()) as output:
        run_goal(study.file, "preprocess", executor=execute_stub)
    slides = pd.read_csv(directory / "results/slides.csv", keep_default_na=False).set_index("slide")
    return PreprocessingResult(directory, slides, output.getvalue())


def replace_stains(image, first_stain, second_stain, strengths=(1, 1)):
    """Unmix `image` into hematoxylin and eosin, and remix it with two other stain vectors."""
    concentrations = (-np.log((image + 1.0) / 245) @ np.linalg.pinv([HEMATOXYLIN, EOSIN])).clip(0)
    optical_density = (concentrations * strengths) @ np.array([first_stain, second_stain])
    return (244 * np.exp(-optical_density)).astype(np.uint8)


def simulate_tinted_slide(background_color):
    """Return two tiles of tissue, and one that is three fifths background."""
    image, tissue = np.full((512, 2560, 3), 243, np.uint8), simulate_tissue(1, 2, 90)
    image[:, :1024] = tissue
    image[:, 1536:1740] = tissue[:, :204]
    return (image * (np.array(background_color) / 243)).astype(np.uint8)


@pytest.fixture(scope="module")
def mixed_cohort(tmp_path_factory):
    """One directory with a slide of every kind, preprocessed."""
    directory, seeds = tmp_path_factory.mktemp("mixed") / "in", iter(range(100))

    def sample_tissue(columns=1):
        return simulate_tissue(1, columns, next(seeds))

    images = {
        "plain": sample_tissue(),
        "faded": replace_stains(sample_tissue(), HEMATOXYLIN, EOSIN, (0.45, 0.45)),
        "weak-eosin": replace_stains(sample_tissue(), HEMATOXYLIN, EOSIN, (1, 0.4)),
        "brown": replace_stains(sample_tissue(), COUNTERSTAIN, DAB),
        "counterstain": replace_stains(sample_tissue(), COUNTERSTAIN, COUNTERSTAIN, (1, 0.4)),
        "gray": np.dstack([sample_tissue()[..., 1]] * 3),
        "dapi": (255 - sample_tissue()[..., :1]) * np.array([0, 0, 1], np.uint8),
        "green": (255 - sample_tissue()[..., :2]) @ np.array([[0, 0, 1], [0, 1, 0]], np.uint8),
        "white-background": simulate_tinted_slide((243, 243, 243)),
        "yellow-background": simulate_tinted_slide((225, 215, 190)),
        "gray-background": simulate_tinted_slide((195, 195, 195)),
        "thin-core": np.pad(sample_tissue(2)[:150], ((300, 574), (0, 0), (0, 0)), constant_values=243),
        "#recycle/deleted": sample_tissue(),
        "$RECYCLE.BIN/deleted": sample_tissue(),
    }
    for name, image in images.items():
        write_svs(directory / f"{name}.svs", image)
    write_svs(directory / "tenfold.svs", sample_tissue(), mpp=5)
    write_svs(directory / "confirmed.svs", sample_tissue(), mpp=5)
    write_svs(directory / "odd.extension", sample_tissue())
    write_svs(directory / "cut.svs", sample_tissue(2))
    os.truncate(directory / "cut.svs", 60_000)
    ome_options = {"tile": (256, 256), "compression": "zlib"}
    pixel_size = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
    tifffile.imwrite(directory / "sized.ome.tiff", sample_tissue(), metadata=pixel_size, **ome_options)
    planar_options = ome_options | {"photometric": "minisblack", "metadata": pixel_size | {"axes": "CYX"}}
    tifffile.imwrite(directory / "planar.ome.tif", np.moveaxis(sample_tissue(), 2, 0), **planar_options)
    tifffile.imwrite(directory / "striped.tif", sample_tissue())
    write_dicom(directory / "P7/first.dcm", sample_tissue(), 1)
    write_dicom(directory / "P7/IM0002", sample_tissue(2), 2)
    write_dicom(directory / "P8/level.dcm", sample_tissue(), 3)
    write_mrxs(directory / "whole.mrxs", sample_tissue())
    write_mrxs(directory / "late.mrxs", sample_tissue())
    (directory / "late").rename(directory.parent / "late")
    write_image(directory / "photo.png", sample_tissue())
    write_image(directory / "plain.jpg", sample_tissue()[::4, ::4])
    (directory / "olympus.vsi").write_bytes(b"II*")
    (directory / "notes.docx").write_text("notes")
    return preprocess(directory.parent, COHORT + "slide_mpp = { confirmed = 0.5 }", SETTINGS)


@pytest.mark.parametrize(
    ("slide", "tile_count"),
    [
        *((name, 1) for name in ("plain", "faded", "weak-eosin", "confirmed", "odd.extension", "sized")),
        *((name, 1) for name in ("first", "P8", "whole")),
        *((name, 2) for name in ("white-background", "yellow-background", "gray-background", "IM0002")),
    ],
)
def test_valid_slide_is_tiled(mixed_cohort, slide, tile_count):
    row = mixed_cohort.slides.loc[slide]
    assert row.status == "ok"
    assert row.n_tiles == tile_count
    assert float(row.mpp) == 0.5


@pytest.mark.parametrize(
    ("slide", "status", "reason"),
    [
        ("brown", "excluded", "not H&E: it is brown"),
        ("counterstain", "excluded", "not H&E: it shows no eosin"),
        ("gray", "failed", "the slide is gray"),
        ("dapi", "failed", "not a brightfield"),
        ("green", "failed", "not a brightfield"),
        ("thin-core", "failed", "tiling.max_white_share"),
        ("tenfold", "failed", "5 µm per pixel, far from the usual 0.5"),
        ("planar", "failed", "gray"),
        ("striped", "failed", "not tiled. Convert it with libvips"),
        ("late", "failed", "directory late/ is missing"),
        ("photo.png", "excluded", "PNG picture"),
        ("olympus.vsi", "excluded", "does not read the format .vsi"),
        ("cut", "failed", "truncated"),
    ],
)
def test_invalid_slide_is_reported_with_its_reason(mixed_cohort, slide, status, reason):
    row = mixed_cohort.slides.loc[slide]
    assert row.status == status
    assert reason in row.reason
    assert row.n_tiles == 0


def test_intact_slides_are_not_reported_as_damaged(mixed_cohort):
    reasons = mixed_cohort.slides.reason.drop("cut")
    assert reasons[reasons.str.contains("damaged")].to_dict() == {}


def test_every_file_is_a_slide_or_is_listed_by_check(mixed_cohort, capsys):
    _, output = run_cli(capsys, "check", mixed_cohort.directory, "--json")
    expected = {"#recycle/", "$RECYCLE.BIN/", "notes.docx", "plain.jpg"}
    assert set(json.loads(output)["other_files"]["a"]) == expected
    assert len(mixed_cohort.slides) == 26


def test_run_prints_ignored_files_and_excluded_slides(mixed_cohort):
    assert "notes.docx" in mixed_cohort.output
    assert "brown (a): not H&E" in mixed_cohort.output


def test_dicom_series_in_one_directory_belong_to_one_patient(mixed_cohort):
    assert mixed_cohort.slides.patient[["first", "IM0002"]].tolist() == ["P7", "P7"]


@pytest.mark.parametrize("slide", ["yellow-background", "gray-background"])
def test_background_tint_is_removed_from_tiles(mixed_cohort, slide):
    def read_first_tile(name):
        content = mixed_cohort.read_store_member(name, "tiles/000000.jpg")
        return np.asarray(Image.open(io.BytesIO(content)), float)

    assert np.abs(read_first_tile(slide) - read_first_tile("white-background")).mean() < 4


def test_mrxs_slide_is_retried_when_its_data_directory_appears(mixed_cohort, tmp_path):
    directory = shutil.copytree(mixed_cohort.directory, tmp_path / "copy")
    (directory / "late").rename(directory / "in/late")
    assert preprocess(directory, (directory / "study.toml").read_text()).slides.status["late"] == "ok"


def test_any_stain_is_accepted_after_normalization_is_disabled(mixed_cohort, tmp_path):
    directory = shutil.copytree(mixed_cohort.directory, tmp_path / "copy")
    slides = preprocess(directory, COHORT, SETTINGS.replace("[run]", "normalize = false\n[run]")).slides
    assert set(slides.status[["brown", "counterstain", "gray"]]) == {"ok"}


@requires_real_data
def test_real_slides_pass_when_faded_and_fail_when_restained_with_dab(tmp_path):
    for index, path in enumerate(sorted(REAL_DATA.glob("slides/*"))):
        slide = openslide.OpenSlide(path)
        size = np.minimum(slide.dimensions, 3072).tolist()
        image = np.asarray(slide.read_region((0, 0), 0, size).convert("RGB"))
        write_svs(tmp_path / f"in/real{index}.svs", image)
        write_svs(tmp_path / f"in/faded{index}.svs", (255 * (image / 255) ** 0.6).astype(np.uint8))
        write_svs(tmp_path / f"in/brown{index}.svs", replace_stains(image, COUNTERSTAIN, DAB))
    slides = preprocess(tmp_path, COHORT, SETTINGS).slides
    assert sorted(slides.index[slides.status != "ok"]) == ["brown0", "brown1"]


@pytest.mark.parametrize("difference", ["header", "format"])
def test_same_scan_in_two_cohorts_stops_the_run(tmp_path, capsys, difference):
    if difference == "header":
        write_svs(tmp_path / "in/P1.svs", simulate_tissue())
        write_svs(tmp_path / "external/Q9.svs", simulate_tissue(), note="|Filename = anonymous")
    else:
        write_dicom(tmp_path / "in/P1.dcm", simulate_tissue(), 1)
        (tmp_path / "external").mkdir()
        tifffile.imwrite(tmp_path / "external/Q9.tif", simulate_tissue(), tile=(256, 256))
    write_study(tmp_path, COHORT, '[cohorts.b]\nrole = "external"\nslides = "external"', SETTINGS)
    status, output = run_cli(capsys, "run", "all", tmp_path)
    assert status == 1
    assert "same slide: P1 " in output
    assert "Q9" in output


def test_rgb_jpeg_dicom_is_refused_only_by_openslide_4_0_0(tmp_path, capsys, monkeypatch):
    write_dicom(tmp_path / "in/rgb.dcm", simulate_tissue(), 1, stored="jpeg")
    write_dicom(tmp_path / "in/plain.dcm", simulate_tissue(seed=1), 2)
    write_study(tmp_path, COHORT, SETTINGS)
    with monkeypatch.context() as patch:
        patch.setattr("openslide.__library_version__", "4.0.0")
        _, output = run_cli(capsys, "check", tmp_path)
    assert "will fail: rgb (OpenSlide 4.0.0 gives" in output
    assert preprocess(tmp_path, COHORT, SETTINGS).slides.status.tolist() == ["ok", "ok"]


def test_resolution_is_inferred_only_from_adjacent_precut_tiles(tmp_path):
    corners = {"sparse": [(1024, 0), (8192, 12288)], "dense": [(0, 0), (1024, 0), (0, 1024), (1024, 1024)]}
    for seed, slide in enumerate(corners):
        tile = cv2.resize(simulate_tissue(seed=seed), (64, 64))
        for x, y in corners[slide]:
            write_image(tmp_path / f"in/{slide}/{slide}_({x},{y}).jpg", tile)
    cohort = '[cohorts.a]\ntiles = "in"\ntile_um = 256\nnormalized = true'
    assert preprocess(tmp_path, cohort, SETTINGS).slides.mpp.to_dict() == {"dense": "0.25", "sparse": ""}


# Rectangles on a slide of one row of four tiles.
FIRST, SECOND, REST, ALL = (
    make_rectangle(512 * left, 0, 512 * right, 512) for left, right in [(0, 1), (1, 2), (1, 4), (0, 4)]
)


def format_xml_points(tag, ring):
    return "".join(f'<{tag} Order="{index}" X="{x},0" Y="{y}"/>' for index, (x, y) in enumerate(ring))


def format_imagescope(*layers):
    annotations = "".join(
        f'<Annotation Name="{name}"><Regions><Region {attributes}>'
        f"<Vertices>{format_xml_points('Vertex', ring)}</Vertices></Region></Regions></Annotation>"
        for name, attributes, ring in layers
    )
    return f"<Annotations>{annotations}</Annotations>"


def format_asap(*groups):
    annotations = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{name}">'
        f"<Coordinates>{format_xml_points('Coordinate', ring)}</Coordinates></Annotation>"
        for name, ring in groups
    )
    return f"<ASAP_Annotations><Annotations>{annotations}</Annotations></ASAP_Annotations>"


def format_slideflow(*regions):
    rows = [f"{name},{x},{y},{label}" for name, label, ring in regions for x, y in ring]
    return "\n".join(["ROI_Name,X_base,Y_base,label", *rows])


def format_qupath(*regions):
    return json.dumps([make_polygon_feature(ring, classification=label) for label, ring in regions])


# For each annotation file: its content, and the grid indices of the tiles that it selects.
ANNOTATIONS = {
    "derived.geojson": (
        format_qupath(({"names": ["Tumor", "Invasive"]}, FIRST), ({"names": ["Stroma", "Tumor"]}, REST)),
        [0],
    ),
    "spelled.geojson": (
        format_qupath(("TUMOUR 1", FIRST), ({"name": "Adenocarcinoma"}, SECOND), ("Other", ALL)),
        [0, 1],
    ),
    "negated.geojson": (format_qupath(("tumor", FIRST), ("Non-tumor", REST), ("tumor-free", ALL)), [0]),
    "ignored.geojson": (
        format_qupath(("Tumor", ALL), ("Ignore*", FIRST), ({"names": ["Tumor", "Necrosis"]}, SECOND)),
        [2, 3],
    ),
    "island.geojson": (format_qupath(("Tumor", ALL), ("Normal glands", SECOND)), [0, 2, 3]),
    "named.geojson": (
        json.dumps([make_polygon_feature(FIRST, name="Tumor"), make_polygon_feature(REST, name="Stroma")]),
        [0],
    ),
    "unmarked.geojson": (
        json.dumps([make_polygon_feature(FIRST, name="left piece"), make_polygon_feature(SECOND)]),
        [0, 1],
    ),
    "custom-class.geojson": (format_qupath(("CRC", FIRST), ("Polyp", REST)), [0]),
    "only-stroma.geojson": (format_qupath(("Stroma", ALL)), []),
    "two.csv": (format_slideflow(("A", "", FIRST), ("B", "", make_rectangle(1536, 0, 2048, 512))), [0, 3]),
    "typed.csv": ("roi_name,x_base,y_base,label\nA,0,0,Tumor\n,1024,0,\na,1024,512,tumor.\nA,0,512,", [0, 1]),
    "labels.csv": (format_slideflow(("A", "tumor", FIRST), ("B", "stroma", REST)), [0]),
    "negative.xml": (
        format_imagescope(("", 'NegativeROA="0"', ALL), ("", 'NegativeROA="1"', SECOND)),
        [0, 2, 3],
    ),
    "layers.xml": (
        format_imagescope(("Tumor", 'Type="2"', [(0, 0), (1024, 512)]), ("Normal", "", REST)),
        [0, 1],
    ),
    "groups.xml": (format_asap(("metastases", ALL), ("_2", FIRST), ("Exclusion", SECOND)), [2, 3]),
}


@pytest.fixture(scope="module")
def annotated_cohort(tmp_path_factory):
    directory = tmp_path_factory.mktemp("annotated")
    for index, (file_name, (content, _)) in enumerate(ANNOTATIONS.items()):
        path = directory / "in" / file_name
        write_svs(path.with_suffix(".svs"), np.roll(simulate_tissue(1, 4), 8 * index, axis=1))
        path.write_text(content)
    (directory / "in/derived.xml").write_text("<ScanInfo/>")
    return preprocess(directory, COHORT + 'outlines = "in"\ntumor_classes = ["crc"]', SETTINGS)


@pytest.mark.parametrize("file_name", [name for name, (_, indices) in ANNOTATIONS.items() if indices])
def test_only_regions_annotated_as_tumor_are_tiled(annotated_cohort, file_name):
    _, expected = ANNOTATIONS[file_name]
    index = json.loads(annotated_cohort.read_store_member(Path(file_name).stem, "index.json"))
    assert [grid_index for grid_index, *_ in index["tiles"]] == expected


def test_slide_without_a_tumor_annotation_fails(annotated_cohort):
    row = annotated_cohort.slides.loc["only-stroma"]
    assert row.status == "failed"
    assert "['Stroma'], and none is 'Tumor'" in row.reason
