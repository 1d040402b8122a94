"""Reading and validating study.toml, including the test cohorts that a fold column defines."""

import tomllib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd
from pydantic import ValidationError

from histoslam.config.cohorts import Cohort, is_training_value, select_test_values
from histoslam.config.fields import format_validation_error
from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY, Layout, find_project_directory, resolve_layout
from histoslam.config.schema import Settings
from histoslam.constants import CLASSES_KIND, TUMOR_TARGET
from histoslam.exceptions import InputError
from histoslam.utils.tables import read_table
from histoslam.utils.text import is_missing, normalize_id, read_text


@dataclass(frozen=True)
class StudyFile:
    """A study file's path and validated settings. It reads no slides and no clinical tables."""

    file: Path
    settings: Settings
    output_directory: Path | None = None  # replaces the default results directory

    @cached_property
    def paths(self) -> Layout:
        """The directories and files that the study writes."""
        return replace(resolve_layout(self.file), output_directory=self.output_directory)

    @property
    def simulated(self) -> bool:
        """Whether any cohort is simulated."""
        return any(cohort.is_simulated for cohort in self.settings.cohorts.values())

    def get_cohort_names(self, role: str) -> list[str]:
        """Return the names of the cohorts with `role`: "train", "external" or "generator"."""
        return [name for name, cohort in self.settings.cohorts.items() if cohort.role == role]

    def name_of(self, target: str, class_name: str | None = None) -> str:
        """Return the display name of `target` in figures and the report, or of its class `class_name`."""
        target_settings = self.settings.targets.get(target)
        if class_name is not None:
            return target_settings.class_names.get(class_name, class_name) if target_settings else class_name
        if target_settings:
            return target_settings.name or target
        return "Tumor detection" if target == TUMOR_TARGET else target

    def named(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a copy of the result `table` with display names in `target` and, if it exists, `class`."""
        display_table = table.assign(target=table.target.map(self.name_of))
        if "class" in table:
            display_table["class"] = list(map(self.name_of, table.target, table["class"]))
        return display_table

    def get_target_kind(self, target: str) -> str:
        """Return the kind of `target`: "classes", "number" or "survival"."""
        return CLASSES_KIND if target == TUMOR_TARGET else self.settings.targets[target].kind

    def get_classes(self, target: str) -> tuple[str, ...]:
        """Return the class names of `target`. Of two classes, the positive one is first."""
        if target == TUMOR_TARGET:
            return ("tumor", "normal")
        return tuple(self.settings.targets[target].values_by_class)

    def get_tile_um(self, cohort_names: list[str]) -> float | None:
        """Return the cohorts' common tile size in µm, or None if their sizes differ or are unknown."""
        cohorts = [self.settings.cohorts[name] for name in cohort_names]
        sizes_um = {
            cohort.tile_um if cohort.precut_directory else self.settings.tiling.tile_um for cohort in cohorts
        }
        return sizes_um.pop() if len(sizes_um) == 1 else None


def read_study(path: str | Path) -> StudyFile:
    """Return the study in the TOML file `path`, or in `path/study.toml` if `path` is a directory.

    A relative `path` is resolved against the working directory, or else against the project. Raise
    `InputError` if the file is unreadable or invalid, or if an input is inside an output directory.
    """
    study_path = _resolve_study_path(Path(path).expanduser())
    input_paths: list[Path] = []  # validation appends the value of every `UserPath` setting
    try:
        raw_settings = tomllib.loads("\n".join(read_text(study_path).splitlines()))
        context = {"directory": study_path.parent, "input_paths": input_paths}
        settings = Settings.model_validate(raw_settings, context=context)
    except tomllib.TOMLDecodeError as error:
        hint = "Strings need straight quotes, and a path with backslashes needs 'single' quotes."
        raise InputError(f"{study_path}: {error}. {hint}") from None
    except ValidationError as error:
        raise InputError(format_validation_error(error, study_path)) from None
    study = StudyFile(study_path, _split_test_cohorts(settings))
    for input_path in input_paths:
        for directory in study.paths.output_directories:
            if input_path.is_relative_to(directory.resolve()):
                raise InputError(
                    f"{input_path}: this input is in {directory}, a directory that the study writes to. Move "
                    "it elsewhere."
                )
    return study


def _resolve_study_path(path: Path) -> Path:
    """Return the absolute path of the study file that `path` refers to."""
    project_directory = find_project_directory()
    if project_directory is None:
        # Only a checkout is a fallback: results must not be written into an installed wheel.
        is_checkout = (BUNDLED_PROJECT_DIRECTORY / "pyproject.toml").exists()
        project_directory = BUNDLED_PROJECT_DIRECTORY if is_checkout else Path()
    if not path.exists() and (project_directory / path).exists():
        path = project_directory / path
    return (path / "study.toml" if path.is_dir() else path).resolve()


def _split_test_cohorts(settings: Settings) -> Settings:
    """Return `settings` with the test patients of each `fold` column moved to the cohort `NAME_test`.

    That cohort is external, so no test patient influences a model or a threshold.
    """
    cohorts = {}
    for name, cohort in settings.cohorts.items():
        fold_values = _read_fold_values(cohort)
        test_values = select_test_values(fold_values)
        if not (cohort.fold and test_values):
            cohorts[name] = cohort
            continue
        test_name = f"{name}_test"
        if test_name in settings.cohorts:
            raise InputError(
                f"{cohort.clinical_table}: its test patients need the cohort name {test_name}, which is "
                f"taken. Rename [cohorts.{test_name}] in study.toml."
            )
        train_values = fold_values - test_values
        has_folds = len(train_values) > 1 and not all(map(is_training_value, train_values))
        cohorts[name] = cohort.model_copy(
            update={
                "fold": cohort.fold if has_folds else None,
                "include": cohort.include | {cohort.fold: tuple(sorted(train_values))},
            }
        )
        cohorts[test_name] = cohort.model_copy(
            update={
                "role": "external",
                "fold": None,
                "include": cohort.include | {cohort.fold: tuple(sorted(test_values))},
            }
        )
    return settings.model_copy(update={"cohorts": cohorts})


def _read_fold_values(cohort: Cohort) -> set[str]:
    """Return the distinct values of the fold column, or an empty set if the table cannot be read yet."""
    if cohort.fold and cohort.clinical_table:
        with suppress(InputError):  # `check` reports it, with all other errors
            rows = read_table(cohort.clinical_table, ["PATIENT", cohort.fold], (), cohort.columns).rows
            return {normalize_id(value) for value in rows[cohort.fold] if not is_missing(value)}
    return set()
