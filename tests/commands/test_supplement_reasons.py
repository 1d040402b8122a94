"""The supplement of a study with every kind of failure and exclusion names no patient, slide or path."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import histoslam as hs
from histoslam.cohort.filters import MISSING_REASON
from histoslam.cohort.reasons import REASON_LABELS, ReasonCode, upgrade_slides_table
from histoslam.report.build import write_site
from support.images import simulate_tissue
from support.slide_files import write_svs
from support.studies import MSI_TARGET, write_study
from support.tile_cohorts import write_tile_cohort

pytestmark = pytest.mark.renders_figures

# The slide cohort's patient ids are 711 to 729. A decimal, such as 0.711, is no id.
FORBIDDEN_PATTERN = r"(?i)secret|hidden\d|TCGA-ZZ|private|Jane|(?<![\w.#])7[12]\d(?!\w)"
SLIDE_SETTINGS = """
[cohorts.scans]
slides = "private"
outlines = "outlines"
slide_table = "scans.csv"
clinical_table = "scans.csv"
fold = "FOLD"
covariates = ["SAMPLE", "SEX"]
exclude = { 722 = "withdrew consent, as did 723: see ~/private notes by Jane" }
"""
RUN_SETTINGS = "[tiling]\ntile_px = 32\n[run]\nworkers = 1\nmax_failed_share = 1"
EXPECTED_CODES = {
    "hidden713": "unreadable",
    "hidden714": "no_tissue",
    "hidden715": "grayscale",
    "hidden716": "not_brightfield",
    "hidden717": "other_stain",
    "hidden718": "resolution_outlier",
    "hidden719.vsi": "unsupported_format",
    "hidden720": "no_file",
    "hidden721": "no_outline",
    "hidden722": "excluded",
    "hidden723": "not_included",
    "hidden724": "missing_file",
    "hidden725": "no_patient",
    "hidden726": "not_in_slide_table",
    "hidden727": "duplicate",
    "TCGA-ZZ-0001-20A-01-DX1": "control_sample",
}


def write_slide_cohort(directory):
    """Write the slides of `EXPECTED_CODES` and two others, and return their section of study.toml."""
    images = {index: simulate_tissue(1, 1, index) for index in (711, 712, 718, *range(721, 727))}
    gray = simulate_tissue(1, 1, 0)[..., 1:2]
    images |= {
        714: np.full_like(images[711], 243),
        715: np.maximum(gray, 130).repeat(3, axis=2),
        716: (255 - gray) * np.array([0, 0, 1], np.uint8),
        717: (244 * (gray / 255) ** np.array([0.4, 0.85, 1.2])).astype(np.uint8),
        727: images[711],
    }
    for index, image in images.items():
        write_svs(directory / f"private/hidden{index}.svs", image, mpp=5 if index == 718 else 0.5)
    write_svs(directory / "private/TCGA-ZZ-0001-20A-01-DX1.svs", simulate_tissue(1, 1, 1))
    (directory / "private/hidden713.svs").write_bytes(b"no slide")
    (directory / "private/hidden719.vsi").write_bytes(b"II*")

    # Only a tumor slide needs an outline. That of hidden712 is invalid, and its error names the file.
    patients = {f"hidden{index}": str(index) for index in range(711, 728) if index != 726}
    patients |= {"hidden725": "", "hidden727": "711"}
    table = pd.DataFrame({"PATIENT": patients.values(), "FILENAME": patients.keys(), "TISSUE": "normal"})
    table.loc[table.FILENAME.isin(["hidden712", "hidden721"]), "TISSUE"] = "tumor"
    table.loc[len(table)] = ["728", "TCGA-ZZ-0001-20A-01-DX1", ""]
    table.assign(MSI="MSS", FOLD=1, SEX="female", SAMPLE="S-" + table.PATIENT).to_csv(
        directory / "scans.csv", index=False
    )
    (directory / "outlines").mkdir()
    (directory / "outlines/hidden712.geojson").write_text("{")
    included = [patient for patient in table.PATIENT.unique() if patient not in ("", "723")]
    return f"{SLIDE_SETTINGS}include = {{ PATIENT = {included} }}"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reasons") / "study"
    tiles = write_tile_cohort(directory, "secret", ["MSI", "MSS"] * 4 + ["", "MSS"], normal_every=0)
    folds = [*[1, 1, 2, 2] * 2, 1, ""]
    clinical = pd.read_csv(directory / "secret_clinical.csv").assign(FOLD=folds)
    clinical.to_csv(directory / "secret_clinical.csv", index=False)
    sections = [tiles.replace("cohorts.secret", "cohorts.tiles") + 'fold = "FOLD"']
    sections += [write_slide_cohort(directory), MSI_TARGET, RUN_SETTINGS]
    write_study(directory, *sections).preprocess()
    (directory / "private/hidden724.svs").unlink()
    study = hs.open_study(directory)
    study.preprocess()
    return study


@pytest.fixture(scope="module")
def supplement(study):
    """The supplement's directory. The sample flow and Table 1 are saved as notebook 06 saves them."""
    figures, flow = study.stage("figures"), study.sample_flow()
    figures.figure("sample_flow", hs.plot_flow(flow), flow)
    figures.figure("cohort_table", hs.new_figure(1, 1), study.cohort_table())
    figures.save()
    stages = [study.finished("preprocess"), study.finished("figures")]
    return write_site(study.inventory, stages, anonymous=True).parent


def read_pdf_text(path):
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not installed")
    result = subprocess.run(["pdftotext", "-raw", path, "-"], capture_output=True, text=True, check=True)
    return " ".join(result.stdout.split())


def test_each_failure_and_exclusion_has_its_code(study):
    slides = pd.read_csv(study.paths.results / "slides.csv").query("status != 'ok'")
    assert "reason_code" in slides
    expected = EXPECTED_CODES | {"hidden712": "unreadable", "secret09-tumor": "no_fold"}
    assert dict(zip(slides.slide, slides.reason_code, strict=True)) == expected


def test_left_out_table_keeps_the_details(study):
    reasons = study.left_out().set_index("slide").reason
    assert "hidden712.geojson" in reasons["hidden712"]
    assert "notes by Jane" in reasons["hidden722"]


def test_supplement_text_files_contain_no_id_or_path(study, supplement):
    paths = [path for path in supplement.rglob("*") if path.suffix in (".html", ".csv", ".json", ".txt")]
    texts = {path.name: re.sub(r'(width|height)="\d+"', "", path.read_text()) for path in paths}
    assert "female" in texts["index.html"]
    texts[".report.json"] = re.sub(r"\d+", "", texts[".report.json"])  # file sizes
    pattern = f"{FORBIDDEN_PATTERN}|{re.escape(str(study.file.parent))}"
    assert {name: matches for name, text in texts.items() if (matches := re.findall(pattern, text))} == {}


def test_supplement_contains_no_study_file_notebook_or_figure_data(supplement):
    assert {path.name for path in supplement.iterdir() if path.is_dir()} == {"figures", "pictures"}
    assert [path.name for path in supplement.glob("figures/*")] == ["sample_flow.pdf"]
    assert not list(supplement.rglob("*.toml"))


@pytest.mark.parametrize("path", ["figures/sample_flow.pdf", "supplement/figures/sample_flow.pdf"])
def test_sample_flow_pdf_contains_no_id_or_path(supplement, path):
    text = read_pdf_text(supplement.parent / path)
    assert "no usable tissue" in text
    assert re.findall(f"{FORBIDDEN_PATTERN}|/", text) == []


def test_codes_are_inferred_for_a_slides_table_of_an_earlier_release(study):
    slides = study.slides
    expected = slides.reason_code.replace("no_fold", "not_included")
    slides = slides.assign(reason=slides.reason.replace(MISSING_REASON, "gone: an earlier run found it."))
    assert upgrade_slides_table(slides.drop(columns="reason_code")).reason_code.tolist() == expected.tolist()


def test_every_code_has_a_label():
    assert set(REASON_LABELS) == set(ReasonCode)
