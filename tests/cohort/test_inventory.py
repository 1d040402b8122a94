"""Matching files to patients, and the errors that the inventory reports."""

import shutil

import pytest

from histoslam.cohort.inventory import load_inventory
from histoslam.exceptions import InputError
from support.studies import MSI_TARGET, replace_text, write_study
from support.tile_cohorts import write_tile_cohort

UUID = "8923a151-a690-40b7-9e5a-fcbedfc2394f"
COHORT_WITH_TABLE = '[cohorts.a]\nslides = "in"\nslide_table = "s.csv"'


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def match_files_to_patients(directory, files, table_names, kind="slides"):
    """Return the patient of each of `files`, if the slide table assigns `table_names[i]` to patient Pi."""
    create_files(directory / "in", files)
    rows = [f"P{index},{name}" for index, name in enumerate(table_names)]
    (directory / "s.csv").write_text("\n".join(["PATIENT,FILENAME", *rows]))
    slides = load_inventory(
        write_study(directory, f'[cohorts.a]\n{kind} = "in"\nslide_table = "s.csv"')
    ).included_slides
    patients = {file: slide.patient for slide in slides.itertuples() for file in slide.files.files}
    return [patients.get(file) for file in files]


@pytest.mark.parametrize(
    ("files", "table_names", "expected"),
    [
        (["S1.svs", "S10.svs", "S1-2.svs"], ["S1"], ["P0", None, None]),
        (["a.1.svs", "a.2.svs"], ["a.2", "a.1.svs"], ["P1", "P0"]),
        (["007.svs", "07.svs", "7.svs"], ["7.0", "07", "007"], ["P2", "P1", "P0"]),
        (["Sub folder/Müller 1.SVS"], ["müller 1"], ["P0"]),
        (
            [f"x/TCGA-DX1.{UUID.upper()}.svs", "TCGA-DX2.svs"],
            ["TCGA-DX1", f"TCGA-DX2.{UUID}.svs"],
            ["P0", "P1"],
        ),
        (["a/1.svs", "b/1.svs"], ["b\\1.svs", "a/1"], ["P1", "P0"]),
        (["1.svs", "._1.svs"], ["D:\\scans\\1.svs"], ["P0", None]),
        (["case/level0.dcm", "case/level1.dcm"], ["case"], ["P0", "P0"]),
    ],
)
def test_slides_match_whole_names(tmp_path, files, table_names, expected):
    assert match_files_to_patients(tmp_path, files, table_names) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["S1/a.jpg", "S10/a.jpg", "S100/a.jpg"], ["P0", "P1", None]),
        (["MSI/S1_(0,0).jpg", "MSS/S10_(0,0).jpg", "MSS/S1_2_(0,0).jpg"], ["P0", "P1", None]),
        (["MSI/blk-AAAD-S1.png", "MSS/S10-blk-AAAD.png", "MSS/S10_003.jpg"], ["P0", "P1", "P1"]),
        (["S1/S1_(0,0).jpg", "S1/S1_(0,0)._aug1.jpg", "S1/S1.txt"], ["P0", None, None]),
        (["S1/S1_001.jpg", "S1_2/S1_2.jpg"], ["P0", None]),
    ],
)
def test_tiles_match_by_directory_or_file_name(tmp_path, files, expected):
    assert match_files_to_patients(tmp_path, files, ["S1", "S10"], "tiles") == expected


@pytest.mark.parametrize(
    ("files", "table_names", "message"),
    [
        (["a/1.svs", "b/1.svs"], ["1"], "fits both"),
        (["1.svs"], ["1", "1.svs"], "earlier row that disagrees"),
        (["1.svs"], ["a/1", "b/1"], "all fit"),
        (["1.svs"], ["2"], "matches nothing"),
    ],
)
def test_ambiguous_matches_are_errors(tmp_path, files, table_names, message):
    with pytest.raises(InputError, match=message):
        match_files_to_patients(tmp_path, files, table_names)


def test_labels_come_from_class_directories_and_patients_from_the_pattern(tmp_path):
    create_files(tmp_path / "in", ["MSI/x-P01-a.jpg", "MSI/y-P01-b.jpg", "MSS/x-P02-a.jpg", "MSS/other.jpg"])
    cohort = '[cohorts.a]\ntiles = "in"\npatient_pattern = "P.."'
    inventory = load_inventory(
        write_study(tmp_path, cohort, MSI_TARGET.replace('column = "MSI"', 'column = "FOLDER"'))
    )
    assert inventory.labels["a", "msi"] == {"P01": "MSI", "P02": "MSS"}
    assert [len(files.files) for files in inventory.included_slides.files] == [2, 1]
    assert inventory.slides.reason.iloc[-1] == "its name does not match patient_pattern"


def test_all_input_errors_are_reported_together(tmp_path):
    cohorts = (
        write_tile_cohort(tmp_path, "a", ["MSI", "MSS"]),
        write_tile_cohort(tmp_path, "b", ["MSI", "MSS"], role="external"),
    )
    replace_text(tmp_path / "a_clinical.csv", "a01,MSS", "a01,MSS\na01,MSI")
    replace_text(tmp_path / "b_clinical.csv", "b01,MSS", "b01,stable")
    replace_text(tmp_path / "b_slides.csv", "b00,", "A00,")
    with pytest.raises(InputError) as error:
        load_inventory(write_study(tmp_path, *cohorts, MSI_TARGET))
    for message in (
        "conflicting values of MSI for the patients a01",
        "'stable'",
        "shares patients with b: a00",
    ):
        assert message in str(error.value)


def write_duplicate_slides(directory, second_patient):
    """Write a study in which slide b is a copy of slide a, which belongs to patient 1."""
    (directory / "in").mkdir()
    (directory / "in/a.svs").write_bytes(bytes(range(256)) * 100)
    shutil.copy(directory / "in/a.svs", directory / "in/b.svs")
    (directory / "s.csv").write_text(f"PATIENT,FILENAME\n1,a\n{second_patient},b")
    return write_study(directory, COHORT_WITH_TABLE)


def test_duplicate_slide_of_another_patient_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"same slide: a .*, b "):
        load_inventory(write_duplicate_slides(tmp_path, second_patient=2))


def test_duplicate_slide_of_the_same_patient_is_excluded(tmp_path):
    slides = load_inventory(write_duplicate_slides(tmp_path, second_patient=1)).slides
    assert slides.reason.tolist() == ["", "a copy: the same content as a"]


def test_slides_that_differ_in_one_byte_are_not_duplicates(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "ab":
        (tmp_path / f"in/{name}.svs").write_bytes(bytes(10_000) + name.encode() + bytes(990_000))
    slides = load_inventory(write_study(tmp_path, '[cohorts.a]\nslides = "in"')).slides
    assert slides.reason.tolist() == ["", ""]


@pytest.mark.parametrize(
    ("kind", "file"), [("slides", "site/P01-a.svs"), ("tiles", "P01/0.jpg"), ("tiles", "x/P01_0.jpg")]
)
def test_anchored_patient_pattern_is_matched_against_each_path_component(tmp_path, kind, file):
    create_files(tmp_path / "in", [file])
    study = write_study(tmp_path, f'[cohorts.a]\n{kind} = "in"\npatient_pattern = "^P(..)"')
    assert load_inventory(study).included_slides.patient.tolist() == ["01"]


def test_tissue_and_resolution_are_read_from_the_slide_table(tmp_path):
    create_files(tmp_path / "in", ["a.svs", "b.svs"])
    (tmp_path / "s.csv").write_text("Patient;Filename;Tissue;mpp\n1;a;;0,25\n1;b;Non-tumor;n/a")
    slides = load_inventory(write_study(tmp_path, COHORT_WITH_TABLE)).included_slides
    assert slides.tissue.tolist() == ["tumor", "normal"]
    assert slides.mpp.tolist() == [0.25, None]


def test_invalid_tissue_and_resolution_are_reported_with_line_numbers(tmp_path):
    create_files(tmp_path / "in", ["a.svs", "b.svs"])
    (tmp_path / "s.csv").write_text("Patient;Filename;Tissue;mpp\n1;a;?;\n1;b;normal;353")
    with pytest.raises(InputError, match=r"line 2: TISSUE is '\?'.*\n.*line 3: MPP is '353'"):
        load_inventory(write_study(tmp_path, COHORT_WITH_TABLE))


def test_input_inside_an_output_directory_is_an_error(tmp_path):
    create_files(tmp_path, ["results/a.svs"])
    with pytest.raises(InputError, match="writes to"):
        write_study(tmp_path, '[cohorts.a]\nslides = "results"')
