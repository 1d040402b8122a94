"""Writing, editing and training studies through the library, without a notebook."""

import histoslam as hs

MSI_TARGET = '[targets.msi]\ncolumn = "MSI"\npositive = ["MSI"]\nnegative = ["MSS"]\n'
OUTCOME_TARGETS = """
[targets.score]
kind = "number"
column = "SCORE"
[targets.os]
kind = "survival"
time = "MONTHS"
column = "STATUS"
positive = ["dead"]
negative = ["alive"]
"""


def write_study(directory, *sections):
    """Write `sections` to study.toml in `directory`, and return the opened study."""
    (directory / "study.toml").write_text("\n".join(sections), encoding="utf-8")
    return hs.open_study(directory / "study.toml")


def preprocess_study(directory, *sections):
    """Write a study, tile its slides in this process, and return it."""
    study = write_study(directory, *sections, "[run]\nworkers = 1")
    study.preprocess()
    return study


def train_target(study, target):
    """Save the tables and models that notebook 02 saves for `target`."""
    stage = study.stage("train", target)
    bags = study.bags(target)
    methods = hs.standard_methods(bags)
    scores = hs.cross_validate(methods, bags)
    hs.add_results(stage, scores)
    hospital_scores = None
    for hospital_bags in bags.deals(1, by="hospital"):
        hospital_scores = hs.cross_validate(methods, hospital_bags)
        hs.add_results(stage, hospital_scores, scores.thresholds)
    hs.add_audit(stage, scores, hospital_scores)
    hs.save_models(stage, methods, bags, scores.thresholds)
    stage.save()


def validate_target(study, target):
    """Save the tables that notebook 03 saves for `target`."""
    trained = study.finished("train", target)
    stage = study.stage("external", target)
    bags = study.bags(target, "external")
    for cohort in bags.slides.cohort.unique():
        scores = hs.validate_externally(trained, bags.where(bags.slides.cohort == cohort))
        hs.add_results(stage, scores)
        hs.add_audit(stage, scores)
    stage.save()


def replace_text(path, old, new):
    """Replace every `old` in the file at `path`, which must contain it."""
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
