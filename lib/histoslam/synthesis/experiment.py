"""The CGAN experiment of one target: its training, audit and test patients, and its generators' recipes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd

from histoslam.cohort.covariates import get_hospitals
from histoslam.cohort.folds import assign_folds, assign_hospital_folds, has_normal_class
from histoslam.cohort.inventory import Inventory
from histoslam.cohort.targets import get_table_folds, require_training_patients, select_labeled_slides
from histoslam.config.loader import StudyFile
from histoslam.config.schema import Synthesis
from histoslam.constants import NORMAL
from histoslam.exceptions import InputError
from histoslam.features.cache import CachedFeatures
from histoslam.features.encoder import compute_weights_key
from histoslam.mil.tiles import Tiles
from histoslam.preprocessing.tile_store import open_store
from histoslam.utils.io import hash_values, random_for
from histoslam.utils.source_hash import get_modified_source_digests

# The values of the column `part`, as patients.csv stores them.
TRAINING_PART = "training"
HELD_OUT_PART = "held out"
AUDIT_PART = "audit"

AUDIT_FRACTION = 0.2  # of each class's patients
CACHE_VERSION = 2  # part of every generator's key
PREVIEW_TILE_COUNT = 3  # of each class
MODE_COLLAPSE_THRESHOLD = 0.35  # relative to the real tiles' diversity


@dataclass(frozen=True)
class GeneratorRecipe:
    """The specification of one generator: its architecture, its classes and its data."""

    name: str
    architecture: str
    cohort: str  # several cohorts' names are joined by "+"
    classes: tuple[str, ...]  # the target's classes, and `NORMAL` if it also generates normal tissue
    tiles: Tiles  # the training tiles
    non_member_tiles: Tiles  # of other patients of the same cohort, for the privacy audit and the quiz


@dataclass(frozen=True, eq=False)
class SynthesisPlan:
    """The patients, tiles and generator recipes of one target, in the fold `fold`."""

    study: StudyFile
    target: str
    slides: pd.DataFrame  # a row for each slide and `fold`, with its `part`
    generator_slides: pd.DataFrame  # of the cohorts that only train additional generators
    fold: int = 1

    mode_collapse_threshold: ClassVar[float] = MODE_COLLAPSE_THRESHOLD

    @property
    def settings(self) -> Synthesis:
        """Return the study's `[synthesis]` settings."""
        return self.study.settings.synthesis

    @property
    def source(self) -> CachedFeatures:
        """Return the study's tile stores and feature cache."""
        return CachedFeatures(self.study)

    @property
    def classes(self) -> tuple[str, ...]:
        """Return the target's classes."""
        return self.study.get_classes(self.target)

    @cached_property
    def folds(self) -> list["SynthesisPlan"]:
        """Return a plan for each fold that has its own generators."""
        folds = self.slides.fold.unique().tolist()
        return [self if fold == self.fold else replace(self, fold=fold) for fold in folds]

    @property
    def patients(self) -> pd.DataFrame:
        """Return a row for each patient and fold, with the patient's `class` and `part`."""
        tumor_first = self.slides.sort_values("class", key=lambda names: names == NORMAL, kind="stable")
        return tumor_first.drop_duplicates(["fold", "patient"])[["patient", "class", "part", "fold"]]

    @cached_property
    def train(self) -> Tiles:
        """Return the tumor tiles on which the main generator is trained."""
        tiles = self.recipes[0].tiles
        return tiles[tiles.table["class"] != NORMAL]

    @cached_property
    def test(self) -> Tiles:
        """Return the tumor tiles of this fold's held-out patients."""
        is_held_out = (self.slides.fold == self.fold) & (self.slides.part == HELD_OUT_PART)
        return self._select_tiles(self.slides[is_held_out], required_classes=())

    @cached_property
    def recipes(self) -> list[GeneratorRecipe]:
        """Return a recipe for each architecture, then for each generator cohort. The main one is first."""
        architectures = list(dict.fromkeys(self.settings.architectures))
        fold_slides = self.slides[self.slides.fold == self.fold]
        suffix = f"-fold{self.fold}" if self.fold > 1 else ""
        training_cohort = "+".join(self.study.get_cohort_names("train"))
        recipes = [
            self._build_recipe(architecture + suffix, architecture, training_cohort, fold_slides)
            for architecture in architectures
        ]
        main_architecture = architectures[0]
        for cohort in self.settings.generator_cohorts:
            slides = self.generator_slides[self.generator_slides.cohort == cohort]
            slides = assign_audit_split(slides, self.study.settings.seed)
            recipes.append(
                self._build_recipe(f"{main_architecture}-{cohort}", main_architecture, cohort, slides)
            )
        return recipes

    @property
    def every_recipe(self) -> list[GeneratorRecipe]:
        """Return the recipes of all folds. A generator cohort's recipe, which they share, appears once."""
        recipe_by_name = {recipe.name: recipe for plan in self.folds for recipe in plan.recipes}
        return list(recipe_by_name.values())

    def compute_generator_key(self, recipe: GeneratorRecipe) -> str:
        """Return the cache key of the generator of `recipe`.

        It hashes the tiles' content, so touching, copying or retiling a slide causes no retraining.
        """
        table = recipe.tiles.table
        digest_by_store = {
            store_key: open_store(self.study.paths.get_store_path(store_key)).digest
            for store_key in table.store.unique()
        }
        tile_identities = table[["class", "tile"]].assign(
            store=table.store.astype(str).map(digest_by_store), patient=pd.factorize(table.patient)[0]
        )
        architecture_settings = getattr(self.settings, recipe.architecture).model_dump(exclude={"weights"})
        encoder_key = None
        if recipe.architecture == "default":
            encoder_key = compute_weights_key(self.settings.get_encoder_settings("default"))
        return hash_values(
            CACHE_VERSION,
            recipe.architecture,
            architecture_settings,
            encoder_key,
            (self.settings.image_px, self.settings.precision, recipe.classes, self.study.settings.seed),
            tile_identities,
            *get_modified_source_digests(recipe.architecture),
        )

    def _build_recipe(
        self, name: str, architecture: str, cohort: str, slides: pd.DataFrame
    ) -> GeneratorRecipe:
        """Return the recipe for `slides`. Its non-members are the audit part, or else the held-out part."""
        training_slides = slides[slides.part == TRAINING_PART]
        fold_count = self.study.settings.training.folds
        with_normal = self.settings.normal_class and has_normal_class(training_slides, fold_count)
        training_tiles = self._select_tiles(training_slides, self.classes, with_normal)
        non_member_part = AUDIT_PART if (slides.part == AUDIT_PART).any() else HELD_OUT_PART
        non_member_slides = slides[slides.part == non_member_part]
        return GeneratorRecipe(
            name=name,
            architecture=architecture,
            cohort=cohort,
            classes=(*self.classes, NORMAL) if with_normal else self.classes,
            tiles=training_tiles.cap_per_class(self.settings.max_tiles_per_class, self.study.settings.seed),
            non_member_tiles=self._select_tiles(non_member_slides, self.classes, with_normal),
        )

    def _select_tiles(
        self, slides: pd.DataFrame, required_classes: tuple[str, ...], with_normal: bool = False
    ) -> Tiles:
        """Return the tiles of `slides`. Raises `InputError` if one of `required_classes` has none.

        The paper's tiles came from annotated tumor, so a simulated tumor slide gives only the tiles in its
        tumor mask. Normal slides are included only if `with_normal` is set.
        """
        if not with_normal:
            slides = slides[slides["class"] != NORMAL]
        source = self.source
        masks = [np.zeros(0, bool)]  # `np.concatenate` needs an array even if there is no slide
        for slide in slides.itertuples():
            tumor_mask = source.read_tumor_mask(slide) if slide.tissue == "tumor" else None
            masks.append(np.ones(slide.n_tiles, bool) if tumor_mask is None else tumor_mask)
        tiles = Tiles.from_slides(source, slides, ["store", "patient", "class", "hospital"])
        tiles = tiles[np.concatenate(masks)]
        missing_classes = set(required_classes) - set(tiles.table["class"].unique())
        if missing_classes:
            cohort_names = ", ".join(slides.cohort.unique()) or "a generator cohort"
            raise InputError(
                f"{self.study.file}: for synthesis, {cohort_names} needs more patients with tumor tiles of "
                f"{sorted(missing_classes)}: at least one to train on, and another for the privacy audit."
            )
        return tiles.with_table(tiles.table.reset_index(drop=True))


def build_synthesis_plan(
    inventory: Inventory, tiled_slides: pd.DataFrame, target: str, saved_split: pd.DataFrame | None = None
) -> SynthesisPlan:
    """Return the plan of the first fold. Raises `InputError` if `target` is not a synthesis target.

    `tiled_slides` has the rows of `slides.csv`. `saved_split` has each `patient`'s `part` in each `fold`,
    and replaces the split that the settings give.
    """
    study = inventory.study
    if target not in study.settings.synthesis.targets:
        raise InputError(f"{study.file}: {target!r} is not among synthesis.targets. Add it to that list.")
    slides = split_slides(inventory, tiled_slides, target)
    if saved_split is not None:
        slides = slides.drop(columns="part").merge(saved_split[["patient", "fold", "part"]])
    generator_slides = select_synthesis_slides(inventory, tiled_slides, target, "generator")
    first_fold = int(slides.fold.min())
    return SynthesisPlan(study, target, slides.reset_index(drop=True), generator_slides, first_fold)


def select_synthesis_slides(
    inventory: Inventory, tiled_slides: pd.DataFrame, target: str, role: str
) -> pd.DataFrame:
    """Return the slides that are labelled for `target` in the cohorts of `role`, with their `hospital`."""
    slides = select_labeled_slides(inventory, tiled_slides, target, role)
    return slides.assign(hospital=get_hospitals(inventory, slides))


def split_slides(inventory: Inventory, tiled_slides: pd.DataFrame, target: str) -> pd.DataFrame:
    """Return a row for each slide and `fold`, with its `part`, as `synthesis.split` specifies.

    Raises `InputError` if there are too few training patients, or too few hospitals for a split by hospital.
    """
    study = inventory.study
    split = study.settings.synthesis.split
    seed = study.settings.seed
    slides = select_synthesis_slides(inventory, tiled_slides, target, "train")
    external_slides = select_synthesis_slides(inventory, tiled_slides, target, "external")
    require_training_patients(study, slides, target)
    if split == "auto":
        for _, cohort_slides in external_slides.groupby("cohort", sort=False):
            if set(cohort_slides["class"]) >= set(study.get_classes(target)):
                held_out_slides = cohort_slides.assign(part=HELD_OUT_PART)
                return pd.concat([assign_audit_split(slides, seed), held_out_slides]).assign(fold=1)

    slide_folds = _assign_test_folds(inventory, slides, target)
    test_folds = [1] if split == "auto" else sorted(slide_folds.unique())
    fold_tables = []
    for fold in test_folds:
        training_slides = slides[slide_folds != fold].assign(part=TRAINING_PART)
        if split == "hospital":
            training_slides = assign_audit_split(training_slides, seed)
        held_out_slides = slides[slide_folds == fold].assign(part=HELD_OUT_PART)
        fold_tables.append(pd.concat([training_slides, held_out_slides]).assign(fold=fold))
    return pd.concat(fold_tables)


def _assign_test_folds(inventory: Inventory, slides: pd.DataFrame, target: str) -> pd.Series:
    """Return the fold in which each of the training cohort's `slides` is held out."""
    settings = inventory.study.settings
    fold_count = settings.training.folds
    if settings.synthesis.split == "auto":
        return assign_folds(slides, fold_count=3, seed=settings.seed)
    if settings.synthesis.split == "patient":
        table_folds = get_table_folds(inventory, slides, target)
        if table_folds is not None:
            return table_folds
        return assign_folds(slides, fold_count=fold_count, seed=settings.seed)
    hospital_folds = assign_hospital_folds(slides, fold_count=fold_count, seed=settings.seed)
    if hospital_folds is None:
        raise InputError(
            f"{inventory.study.file}: synthesis.split is 'hospital', but too few hospitals have each class "
            f"of {target}. Check the setting `hospital`, or set synthesis.split to 'patient'."
        )
    return hospital_folds


def assign_audit_split(slides: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return `slides` with `part`: audit for `AUDIT_FRACTION` of each class's patients, otherwise training.

    This is needed where the test patients come from other laboratories. With those as non-members, a
    membership inference attack would detect the laboratory, and not membership.
    """
    tumor_slides = slides[slides["class"] != NORMAL]
    class_by_patient = dict(zip(tumor_slides.patient, tumor_slides["class"], strict=True))
    patient_classes = slides.patient.map(class_by_patient).fillna(NORMAL)
    audit_patients = []
    for class_name, class_patients in slides.patient.groupby(patient_classes):
        patients = random_for(seed, "audit", class_name).permutation(sorted(set(class_patients)))
        audit_count = min(math.ceil(AUDIT_FRACTION * len(patients)), len(patients) - 1)
        audit_patients += patients[:audit_count].tolist()
    is_audit = slides.patient.isin(audit_patients)
    return slides.assign(part=is_audit.map({True: AUDIT_PART, False: TRAINING_PART}))
