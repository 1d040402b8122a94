"""histoslam deletes or overwrites only files that it wrote, and backs up models and generators."""

import shutil

import pandas as pd
import pytest

import histoslam as hs
from histoslam.predict import predict
from histoslam.utils.io import write_bytes
from support.cli import run_cli
from support.executors import STAGE_NAMES, execute_library_calls, execute_stub, run_goal
from support.runner_cli import run_goal_in_cli
from support.runner_studies import MINIMAL_EVALUATION, read_backups, read_files, write_user_files
from support.studies import MSI_TARGET, replace_text, write_study
from support.synthesis_studies import minimize_synthesis
from support.tile_cohorts import write_tile_cohort

LABELS = ["MSI", "MSS"] * 8
GENERATOR_WEIGHTS = "msi/synthesis/generators/default/generator.safetensors"


def train_generators(stage, study):
    plan = study.synthesis(stage.target)
    for recipe in plan.every_recipe:
        stage.track_files(hs.train_generator(plan, recipe).files)
    stage.table("patients", plan.patients)


def train_classifiers(stage, study):
    plan = study.synthesis(stage.target, as_trained=True)
    stage.table("patient_scores", hs.score_training_sets(plan, hs.training_sets(plan)))


def execute_with_synthesis(source, executed, parameters):
    """As `execute_library_calls`, and also train the generators and classifiers of notebooks 04 and 05."""
    name = STAGE_NAMES[source.stem]
    train = {"generators": train_generators, "classifiers": train_classifiers}.get(name)
    if train is None:
        execute_library_calls(source, executed, parameters)
        return
    study = hs.open_study(parameters["study"])
    stage = study.stage(name, parameters["target"])
    train(stage, study)
    stage.save()
    write_bytes(executed, source.read_bytes())


def execute_without_classifiers(source, executed, parameters):
    executor = execute_stub if STAGE_NAMES[source.stem] == "classifiers" else execute_with_synthesis
    executor(source, executed, parameters)


@pytest.fixture(scope="module")
def completed_study(tmp_path_factory, training_config, synthesis_config):
    """The directory of a completed study. It held three user files at output paths before the first run."""
    directory = tmp_path_factory.mktemp("backup")
    write_user_files(directory, ["results/metrics.csv", "results/figures.json", "figures/auroc.png"])
    cohort = write_tile_cohort(directory, "a", LABELS, normal_every=0)
    synthesis_config = minimize_synthesis(synthesis_config).replace("[20, 60]", "[20]")
    write_study(directory, cohort, MSI_TARGET, training_config, MINIMAL_EVALUATION, synthesis_config)
    run_goal(directory, "all", executor=execute_with_synthesis)
    return directory


@pytest.fixture
def study_directory(completed_study, tmp_path):
    return shutil.copytree(completed_study, tmp_path / "study")


@pytest.fixture
def study_with_missing_slides(study_directory):
    """`study_directory` without 8 of its 16 slides."""
    for slide_directory in sorted(study_directory.glob("a/*"))[8:]:
        shutil.rmtree(slide_directory)
    return study_directory


def test_only_user_files_at_output_paths_are_backed_up(completed_study):
    assert list(read_files(completed_study / "results/replaced").values()) == [b"user data"] * 3


def test_clean_deletes_every_cache_and_preserves_user_files_and_checkpoints(study_directory, capsys):
    preserved_names = [
        "notes.txt",
        "features/uni_features.h5",
        "tiles/user/1.zip",
        "models/best.pt",
        f"generators/{'0' * 24}/work/checkpoint",
    ]
    write_user_files(study_directory / "derived", preserved_names)
    status, output = run_cli(capsys, "clean", study_directory)
    assert status == 0
    assert "has not finished" in output
    remaining = {str(path) for path in read_files(study_directory / "derived") if path.suffix != ".lock"}
    assert remaining == set(preserved_names)


def test_generator_is_reused_after_clean_and_touched_tiles(study_directory, capsys):
    weights = study_directory / "results" / GENERATOR_WEIGHTS
    expected_content, expected_mtime = weights.read_bytes(), weights.stat().st_mtime_ns
    run_cli(capsys, "clean", study_directory)
    for tile_path in study_directory.glob("a/*/*(0,0).jpg"):
        tile_path.touch()
    assert "04_cgan_msi" in run_goal(study_directory, "synthesis", executor=execute_without_classifiers)
    assert weights.read_bytes() == expected_content
    assert weights.stat().st_mtime_ns == expected_mtime
    assert not list(study_directory.glob("derived/generators/*/done.json"))


def test_replaced_generator_is_backed_up(study_directory, capsys):
    expected_content = (study_directory / "results" / GENERATOR_WEIGHTS).read_bytes()
    replace_text(study_directory / "study.toml", "iterations = 2", "iterations = 1")
    run_goal(study_directory, "synthesis", executor=execute_without_classifiers)
    assert "Backed up the earlier generator default" in capsys.readouterr().out
    assert read_backups(study_directory, GENERATOR_WEIGHTS) == [expected_content]


def test_missing_slides_stop_every_run_and_preserve_results(study_with_missing_slides, capsys):
    directory = study_with_missing_slides
    expected_model = read_files(directory / "results/msi/model")
    for _ in range(2):
        status, output = run_goal_in_cli(capsys, "train", directory, executor=execute_library_calls)
        assert status == 1
        error_message = output.partition("error: ")[2]
        assert "8 ok, 8 failed" in error_message
        assert "make forget" in error_message
    assert read_files(directory / "results/msi/model") == expected_model
    assert pd.read_csv(directory / "results/metrics.csv").n.max() == 16


def test_training_after_forget_backs_up_a_usable_model(study_with_missing_slides, tmp_path, capsys):
    directory = study_with_missing_slides
    expected_model = read_files(directory / "results/msi/model")
    assert run_goal_in_cli(capsys, "train", directory, executor=execute_library_calls)[0] == 1
    assert "Forgot 8 slides" in run_cli(capsys, "forget", directory)[1]

    run_goal(directory, "train", executor=execute_library_calls)
    assert "Backed up the earlier models of msi" in capsys.readouterr().out
    assert pd.read_csv(directory / "results/metrics.csv").n.max() == 8
    [backup_directory] = directory.glob("results/replaced/*/msi/model")
    assert read_files(backup_directory) == expected_model
    assert predict(backup_directory, [tmp_path / "none.svs"], tmp_path / "out").in_training.tolist() == [0]


def test_second_study_has_separate_outputs_and_shares_caches(study_directory, capsys):
    expected_results = read_files(study_directory / "results")
    expected_caches = set(study_directory.glob("derived/[tf]*/**/*"))
    second_study = shutil.copyfile(study_directory / "study.toml", study_directory / "strict.toml")
    replace_text(second_study, "head_c = 1", "head_c = 0.01")
    run_goal(second_study, "figures", executor=execute_library_calls)

    assert "results-strict" in capsys.readouterr().out
    assert read_files(study_directory / "results") == expected_results
    assert set(study_directory.glob("derived/[tf]*/**/*")) == expected_caches
    first_model = read_files(study_directory / "results/msi/model")
    second_model = read_files(study_directory / "results-strict/msi/model")
    assert second_model.keys() == first_model.keys()
    assert second_model != first_model
    assert (study_directory / "figures-strict/auroc.png").exists()
    assert run_goal(study_directory, "all", executor=execute_stub) == []


def test_corrupted_caches_of_every_kind_are_rebuilt(study_directory):
    table_names = ["results/patient_scores.csv", "results/msi/synthesis/patient_scores.csv"]
    expected_tables = [(study_directory / name).read_text() for name in table_names]
    cache_paths = sorted(path for path in study_directory.glob("derived/**/*") if path.is_file())
    for index, path in enumerate(cache_paths):
        content = bytearray(path.read_bytes())
        if index % 7 == 0 and path.suffix != ".json":  # only a checksum detects this
            offset = len(content) // 3
            content[offset : offset + 50] = b"\x55" * 50
        else:
            del content[len(content) // 2 :]
        path.write_bytes(content)
    # This makes the classifiers stale, so that their caches are read too.
    (study_directory / "results/notebooks/05_synthetic_training_msi.ipynb").unlink()

    titles = run_goal(study_directory, "all", executor=execute_with_synthesis)
    assert {"01_preprocessing", "02_training_msi", "05_synthetic_training_msi"} <= set(titles)
    assert [(study_directory / name).read_text() for name in table_names] == expected_tables
