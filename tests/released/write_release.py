"""Write `data/<version>/` with the installed release. Usage: `python -m released.write_release SCRATCH`."""

import json
import shutil
import sys
from contextlib import suppress
from functools import partialmethod
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import histoslam as hs
from histoslam.predict import predict
from released.storage import DATA_DIRECTORY, restore_directory, store_directory

STUDY = """
[cohorts.a]
simulated = { patients = 21, max_normal_share = 0.3 }
[targets.msi]
column = "MSI"
positive = ["MSI"]
negative = ["MSS"]
[targets.subtype]
column = "SUBTYPE"
classes = { first = ["first"], second = ["second"], third = ["third"] }
[tiling]
tile_um = 64
tile_px = 64
max_tiles = 6
[evaluation]
bootstraps = 100
[run]
workers = 1
[training]
input_px = 32
precision = "float32"
head_c = 0.01
"""
CNN = 'encoder = "test_efficientnet"\nweights = "encoders/cnn.safetensors"\n'
TRANSFORMER = """encoder = "test_vit"
weights = "encoders/transformer.safetensors"
timm_options = { depth = 2 }
pooling = "token_and_mean"
"""
FINETUNE = 'recipe = "finetune"\nfinetune = { steps = 30, batch_size = 16, trainable_share = 0.01 }\n'
OUTCOMES = """
[targets.age]
kind = "number"
column = "AGE"
[targets.os]
kind = "survival"
time = "MONTHS"
column = "STATUS"
positive = ["dead"]
negative = ["alive"]
"""
SYNTHESIS = """
[synthesis]
targets = ["msi"]
architectures = ["default", "paper"]
image_px = 64
precision = "float32"
paper = { iterations = 1, batch_size = 4 }
[synthesis.default]
iterations = 2
batch_size = 4
width = 4
"""
RECALIBRATION_COHORT = (
    'simulated = { patients = 12, lab = "b", max_normal_share = 0, normal_slide_share = 1 }'
)
SCORE_COLUMNS = ["slide", "class", "score", "threshold", "call", "no_call", "n_tiles", "n_tumor_tiles"]
SCORE_COLUMNS += ["probability", "ruled_out", "unfamiliar"]


def open_study(scratch_directory, name, text):
    """Write and open a study with its own results. All studies share `scratch/derived`."""
    path = scratch_directory / name / "study.toml"
    path.parent.mkdir()
    restore_directory("inputs", path.parent)
    (path.parent / "derived").symlink_to(scratch_directory / "derived")
    path.write_text(text)
    return hs.open_study(path)


def add_clinical_columns(scratch_directory):
    """Give the simulated patients a label of three classes and a survival time."""
    [path] = scratch_directory.glob("derived/simulated/a-*/CLINI.csv")
    table = pd.read_csv(path)
    index = table.index.to_numpy()
    table["SUBTYPE"] = np.array(["first", "second", "third"])[index % 3]
    table["MONTHS"] = 100 - table.AGE
    table["STATUS"] = np.where(index % 4, "dead", "alive")
    table.to_csv(path, index=False)


def write_feature_cohort(directory):
    """Write simulated h5 files in which feature 0 gives the label."""
    rng = np.random.default_rng(0)
    labels = ["MSI", "MSS"] * 9
    (directory / "training_features").mkdir()
    for index, label in enumerate(labels):
        path = directory / f"training_features/p{index}.h5"
        shutil.copy(directory / "features/simulated.h5", path)
        with h5py.File(path, "r+") as file:
            file["feats"][:] = rng.normal(size=file["feats"].shape) + np.eye(16)[0] * (label == "MSI")
    patients = [f"p{index}" for index in range(len(labels))]
    pd.DataFrame({"PATIENT": patients, "MSI": labels}).to_csv(directory / "clinical.csv", index=False)


def train_models(study, target):
    """Run the training steps of notebook 02, and return the target's results directory."""
    study.preprocess()
    stage = study.stage("train", target)
    bags = study.bags(target)
    methods = hs.standard_methods(bags)
    hs.save_models(stage, methods, bags, hs.cross_validate(methods, bags).thresholds)
    return study.paths.results / target


def store_model(model, name, scratch_directory, output_directory, inputs="slides"):
    """Store a model directory, and the rows that `predict` gives for `inputs`."""
    store_directory(model, output_directory / "models" / name)
    table = predict(model, [scratch_directory / "inputs" / inputs], scratch_directory / "predictions" / name)
    table[table.columns.intersection(SCORE_COLUMNS)].to_csv(
        output_directory / f"models/{name}.csv", index=False
    )


def store_predictions(name, scratch_directory, output_directory, **options):
    """Store the predictions directory of one slide. Only the absolute path in `file` is replaced."""
    model = restore_directory(f"{output_directory.name}/models/{name}", scratch_directory / "copies" / name)
    directory = output_directory / "predictions" / name
    predict(model, [scratch_directory / "inputs/slides/simulated-tumor.tif"], directory, **options)
    path = directory / "predictions.csv"
    path.write_bytes(path.read_bytes().replace(bytes(scratch_directory), b"/simulated"))
    (directory / ".histoslam.lock").unlink(missing_ok=True)


@torch.no_grad()
def make_compressible(tensors):
    """Round each tensor to 15 levels. A layer of over 100,000 weights repeats its first 251."""
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.numel() > 500:
            values = tensor.flatten()
            if len(values) > 100_000 and tensor.shape[1] != 4:  # the mixture's factors stay triangular
                values = values[torch.arange(len(values)) % 251]
            step = values.abs().max().clamp(min=1e-12) / 7
            tensor.copy_(((values / step).round() * step + 0.0).view(tensor.shape))


def wrap_generator_training():
    """Make a generator's weights compressible before the release previews and saves them."""
    from histoslam.synthesis import training

    generate = training.generate_images

    def generate_compressible(sampler, *arguments):
        make_compressible(sampler.state_dict().values())
        is_training = sampler.training
        with torch.no_grad():  # update the batch statistics, so that the tiles have contrast
            for _ in range(30):
                sampler.train()(torch.arange(2))
        sampler.train(is_training)
        return generate(sampler, *arguments)

    return mock.patch.object(training, "generate_images", generate_compressible)


def store_generator(generator, output_directory, **options):
    """Store a generator directory, and two tiles of each class for each set of `sample` options."""
    directory = output_directory / "generators" / generator.name
    store_directory(generator.weights.parent, directory)
    samples = {
        key: np.stack([generator.sample(name, 2, seed=5, **extra) for name in generator.metadata["classes"]])
        for key, extra in ({"independent": {}} | options).items()
    }
    np.savez_compressed(directory.with_suffix(".npz"), **samples)


def submit_quiz_answers(quiz, answers_directory):
    """Answer the page in Chromium as a simulated observer, with every third answer wrong."""
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments).new_page()
        page.goto(quiz.page.as_uri())
        page.fill("#observer", "Simulated observer")
        page.select_option("#role", "histology experience")
        page.get_by_role("button", name="Start", exact=True).click()
        for index, truth in enumerate(json.loads(quiz.key.read_text())["truth"]):
            page.click("#real" if (truth == "real") == bool(index % 3) else "#synthetic")
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as(answers_directory / download.value.suggested_filename)


def store_quiz(quiz, study, score_answers, output_directory):
    submit_quiz_answers(quiz, study.paths.quiz_answers)
    shutil.copytree(study.paths.quiz_answers, output_directory / "quiz/quiz_answers")
    shutil.copytree(quiz.key.parent, output_directory / "quiz/results/msi/synthesis/quiz/keys")
    (output_directory / "quiz/study.toml").write_text(STUDY)
    score_answers(study, "msi").to_csv(output_directory / "quiz/expected.csv", index=False)


def store_study_files(project, open_function, scratch_directory, output_directory):
    """Store the release's study files, and the settings that it reads from each."""
    (output_directory / "studies").mkdir()
    for source in project.glob("data/*/study.toml"):
        path = Path(shutil.copy(source, output_directory / f"studies/{source.parent.name}.toml"))
        settings = open_function(path).settings.model_dump_json(exclude_unset=True, indent=1)
        path.with_suffix(".json").write_text(settings.replace(f"{path.parent}/", ""))


def store_project_record(init, scratch_directory, output_directory):
    init(scratch_directory / "project")
    for name in (".histoslam.json", "data/demo/study.toml"):
        (output_directory / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(scratch_directory / "project" / name, output_directory / "project" / name)


def store_tile_stores(preprocess, scratch_directory, output_directory):
    """Store the tile stores of `inputs/slides.toml`, and its `slides.csv` after a slide was deleted."""
    directory = restore_directory("inputs", scratch_directory / "tiled")
    preprocess(directory / "slides.toml")
    (output_directory / "tiles").mkdir()
    for path in directory.glob("derived/tiles/*.zip"):
        shutil.copy(path, output_directory / "tiles")
    shutil.copy(directory / "results/slides.csv", output_directory / "slides.csv")
    (directory / "slides/simulated-normal.tif").unlink()
    preprocess(directory / "slides.toml")
    shutil.copy(directory / "results/slides.csv", output_directory / "slides_with_missing.csv")


def write_models(scratch_directory, output_directory):
    study = open_study(scratch_directory, "frozen", STUDY + CNN + OUTCOMES)
    study.fetch_cohorts()
    add_clinical_columns(scratch_directory)
    results = train_models(study, "msi")
    for name, directory in {"two_classes": "model", "sota": "baseline", "slam": "slam"}.items():
        store_model(results / directory, name, scratch_directory, output_directory)
    shutil.copy(results / "training.json", output_directory)
    targets = {"three_classes": "subtype", "tumor": "tumor", "number": "age", "survival": "os"}
    for name, target in targets.items():
        store_model(train_models(study, target) / "model", name, scratch_directory, output_directory)

    variants = {"attention": CNN + 'final = "attention"', "finetuned": CNN + FINETUNE}
    for name, training in (variants | {"transformer": TRANSFORMER}).items():
        results = train_models(open_study(scratch_directory, name, STUDY + training), "msi")
        store_model(results / "model", name, scratch_directory, output_directory)

    outlined = hs.open_study(restore_directory("inputs", scratch_directory / "outlined") / "tiles.toml")
    store_model(train_models(outlined, "msi") / "model", "outlined", scratch_directory, output_directory)

    directory = restore_directory("inputs", scratch_directory / "features")
    write_feature_cohort(directory)
    text = (directory / "features.toml").read_text()
    cohort = 'features = "training_features"\nclinical_table = "clinical.csv"'
    target = STUDY[STUDY.index("[targets.msi]") : STUDY.index("[targets.subtype]")]
    (directory / "study.toml").write_text(text.replace('features = "features"', cohort) + target)
    results = train_models(hs.open_study(directory), "msi")
    store_model(results / "model", "feature_files", scratch_directory, output_directory, inputs="features")

    external = open_study(
        scratch_directory, "external", f"[cohorts.b]\n{RECALIBRATION_COHORT}\n[run]\nworkers = 1"
    )
    hs.evaluate(
        study.paths.get_model_directory("tumor"),
        external.file,
        scratch_directory / "evaluation",
        recalibrate=True,
    )
    store_model(scratch_directory / "evaluation/model", "recalibrated", scratch_directory, output_directory)


def write_generators(scratch_directory, output_directory):
    study = open_study(scratch_directory, "synthesis", STUDY + CNN + SYNTHESIS + CNN)
    study.preprocess()
    plan = study.synthesis("msi")
    for recipe in plan.recipes:
        with wrap_generator_training():
            generator = hs.train_generator(plan, recipe)
        options = {"one_patient": {"per_patient": 2}} if recipe.architecture == "default" else {}
        store_generator(generator, output_directory, **options)
    store_quiz(hs.make_quiz(plan, plan.recipes[0]), study, hs.score_answers, output_directory)


def write_checkpoint(scratch_directory, output_directory):
    """Interrupt the default generator of `inputs/tiles.toml` after its first checkpoint, and store that."""
    from histoslam.synthesis import training

    study = hs.open_study(restore_directory("inputs", scratch_directory / "interrupted") / "tiles.toml")
    study.preprocess()
    plan = study.synthesis("msi")
    save_checkpoint = training.save_checkpoint

    def save_and_interrupt(gan, state, path):
        make_compressible(gan.state_dict().values())
        for optimizer in gan.optimizers:
            make_compressible(tensor for moments in optimizer.state.values() for tensor in moments.values())
        save_checkpoint(gan, state, path)
        path.with_name("tiles.bin").unlink(missing_ok=True)
        store_directory(
            path.parent, output_directory / "checkpoint" / path.parent.relative_to(study.paths.directory)
        )
        raise InterruptedError

    with mock.patch.object(training, "save_checkpoint", save_and_interrupt), suppress(InterruptedError):
        hs.train_generator(plan, plan.recipes[0])


def prepare_scratch(scratch_directory):
    """Create the working directory, and make every figure small."""
    restore_directory("inputs", scratch_directory / "inputs")
    (scratch_directory / "derived").mkdir(exist_ok=True)
    savefig = Figure.savefig
    Figure.savefig = partialmethod(lambda *arguments, **options: savefig(*arguments, **options | {"dpi": 20}))


def write_release(scratch_directory):
    from histoslam.commands.init import init_project
    from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY

    output_directory = DATA_DIRECTORY / hs.__version__
    output_directory.mkdir()  # raises rather than replace a release's files
    prepare_scratch(scratch_directory)
    write_models(scratch_directory, output_directory)
    store_predictions("two_classes", scratch_directory, output_directory)
    store_predictions(
        "outlined",
        scratch_directory,
        output_directory,
        slide_table=scratch_directory / "inputs/one_patient.csv",
    )
    write_generators(scratch_directory, output_directory)
    write_checkpoint(scratch_directory, output_directory)
    store_study_files(BUNDLED_PROJECT_DIRECTORY, hs.open_study, scratch_directory, output_directory)
    store_project_record(init_project, scratch_directory, output_directory)
    store_tile_stores(lambda path: hs.open_study(path).preprocess(), scratch_directory, output_directory)


if __name__ == "__main__":
    write_release(Path(sys.argv[1]).resolve())
