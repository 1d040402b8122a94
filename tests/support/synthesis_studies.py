"""Studies of simulated tiles for the tests of generators, exports and the quiz."""

import json
import re
import shutil
from unittest.mock import patch

import pytest

from histoslam.synthesis.generators import get_checkpoint_directory, train_generator
from support.studies import MSI_TARGET, preprocess_study, write_study
from support.tile_cohorts import write_tile_cohort

SYNTHESIS_RESULTS = "results/msi/synthesis"
# The optimizer steps of each training set of `write_three_cohort_study`, under the paper's protocol.
EXPECTED_PAPER_STEPS = {
    "real": 9,
    "synthetic 20": 9,
    "synthetic 60": 24,
    "mixed 60": 24,
    "synthetic 20 (default-extra)": 9,
}


def set_iterations(synthesis_config, iteration_count):
    """Return `synthesis_config` with the default generator's `iterations` replaced."""
    return re.sub(r"iterations = \d+", f"iterations = {iteration_count}", synthesis_config)


def minimize_synthesis(synthesis_config):
    """Return `synthesis_config` for tests that need its outputs, but no converged generator or classifier."""
    return (
        set_iterations(synthesis_config, 2)
        .replace("seeds = 2", "seeds = 1")
        .replace("epochs = 3", "epochs = 1")
    )


def add_settings(synthesis_config, *lines):
    """Return `synthesis_config` with `lines` added to its [synthesis] table."""
    return synthesis_config.replace("[synthesis]", "\n".join(["[synthesis]", *lines]))


def make_synthesis_plan(directory, *sections):
    """Preprocess `sections` with a training cohort `a` of 18 patients, and return the synthesis plan."""
    cohort = write_tile_cohort(directory, "a", ["MSI", "MSS"] * 9, normal_every=0)
    return preprocess_study(directory, cohort, MSI_TARGET, *sections).synthesis("msi")


def write_three_cohort_study(directory, training_config, synthesis_config):
    """Write a training, an external and a generator cohort of 14 patients each, and return the study."""
    cohorts = [
        write_tile_cohort(directory, name, ["MSI", "MSS"] * 7, role=role, normal_every=0, tile_count=13)
        for name, role in {"internal": "train", "external": "external", "extra": "generator"}.items()
    ]
    settings = add_settings(synthesis_config, "generator_cohorts = ['extra']", "max_tiles_per_class = 20")
    return write_study(directory, *cohorts, MSI_TARGET, training_config, settings)


def train_generator_study(directory, training_config, synthesis_config):
    """Save generators of one iteration for the three-cohort study, and return `directory`."""
    study = write_three_cohort_study(directory, training_config, set_iterations(synthesis_config, 1))
    study.preprocess()
    plan = study.synthesis("msi")
    stage = study.stage("generators", "msi")
    for recipe in plan.every_recipe:
        stage.track_files(train_generator(plan, recipe).files)
    stage.table("patients", plan.patients)
    stage.save()
    return directory


# With its default size, the preview would dominate the run time.
@patch("histoslam.synthesis.training.DIVERSITY_TILE_COUNT", 3)
def train_with_and_without_interruption(plan):
    """Return the digests of the plan's generator: trained in one run, and resumed at its third preview."""

    def raise_at_third_preview(previews):
        if len(previews) == 3:
            raise KeyboardInterrupt

    [recipe] = plan.recipes
    uninterrupted_digest = train_generator(plan, recipe).metadata["digest"]
    shutil.rmtree(get_checkpoint_directory(plan, recipe))
    shutil.rmtree(plan.study.paths.results / "msi")
    with pytest.raises(KeyboardInterrupt):
        train_generator(plan, recipe, raise_at_third_preview)
    return uninterrupted_digest, train_generator(plan, recipe).metadata["digest"]


def get_jpeg_header(jpeg):
    """Return the bytes before the start-of-scan marker: the size, the subsampling and all tables."""
    return jpeg[: jpeg.index(b"\xff\xda")]


def read_correct_answers(quiz):
    return json.loads(quiz.key.read_text())["truth"]


def write_answers(study, quiz, file_name, answers, fields=()):
    """Write an answer file for `quiz`. `fields` adds to or overrides its content."""
    content = {"format": 1, "quiz": quiz.id, "observer": "test script", "role": "", "answers": answers}
    study.paths.quiz_answers.mkdir(exist_ok=True)
    (study.paths.quiz_answers / file_name).write_text(json.dumps(content | dict(fields)))
