"""Tile-level results: the top tiles of each class, the channels of a heatmap, and tumor localization."""

import numpy as np
import pandas as pd

from histoslam.constants import NORMAL, TUMOR_TARGET
from histoslam.evaluation.scoring import Scores
from histoslam.metrics.classification import compute_classification_rates
from histoslam.metrics.roc import compute_auroc
from histoslam.mil.pooling import is_tumor, to_display_probabilities

TOP_PATIENT_COUNT = 5  # for each class
TOP_TILE_COUNT = 5  # for each patient


def select_top_tiles(scores: Scores) -> pd.DataFrame:
    """Return, for each class, the most probable tiles of the highest-scoring patients who have that class."""
    slides = scores.bags.slides
    classes = scores.main_model.network.classes
    probabilities = {
        slide_index: to_display_probabilities(outputs, classes)
        for slide_index, outputs in scores.tile_probabilities.items()
    }
    records = []
    for class_index, class_name in enumerate(classes):
        class_slides = slides[slides["class"] == class_name]
        # A tumor class is scored against the other tumor classes only.
        class_count = len(classes if class_name == NORMAL else scores.bags.classes)
        patient_scores = _rank_patients(class_slides, probabilities, class_index, class_count)
        for rank, patient in enumerate(patient_scores.index[:TOP_PATIENT_COUNT], 1):
            tiles = [
                (store, tile_index, probability)
                for slide_index, store in class_slides.store[class_slides.patient == patient].items()
                for tile_index, probability in enumerate(probabilities[slide_index][:, class_index])
            ]
            tiles.sort(key=lambda tile: -tile[-1])  # by descending probability
            for tile in tiles[:TOP_TILE_COUNT]:
                records.append((class_name, rank, patient, patient_scores[patient], *tile))
    columns = ["class", "rank", "patient", "patient_score", "store", "tile", "probability"]
    return pd.DataFrame(records, columns=columns).assign(cohort=scores.table.cohort.iloc[0])


def _rank_patients(
    slides: pd.DataFrame, probabilities: dict[int, np.ndarray], class_index: int, class_count: int
) -> pd.Series:
    """Return each patient's fraction of probability for `class_index`, among the first `class_count` classes.

    The order is descending, except that patients with fewer than `TOP_TILE_COUNT` tiles come last.
    """
    slide_sums = [probabilities[slide_index][:, :class_count].sum(axis=0) for slide_index in slides.index]
    patient_sums = pd.DataFrame(slide_sums, slides.index, range(class_count)).groupby(slides.patient).sum()
    patients = pd.DataFrame(
        {
            "has_enough_tiles": slides.groupby("patient").n_tiles.sum() >= TOP_TILE_COUNT,
            "score": patient_sums[class_index] / patient_sums.sum(axis=1),
        }
    )
    return patients.sort_values(["has_enough_tiles", "score"], ascending=False, kind="stable").score


def compute_map_channels(
    probabilities: np.ndarray, classes: tuple[str, ...], positive_class: str, target: str
) -> np.ndarray:
    """Return tiles × (positive, negative, normal) from a model's `probabilities` of tiles × `classes`.

    The negative channel sums all tumor classes other than `positive_class`.
    """
    normal_class = "normal" if target == TUMOR_TARGET else NORMAL
    class_to_channel = [
        [name == positive_class, name not in (positive_class, normal_class), name == normal_class]
        for name in classes
    ]
    return to_display_probabilities(probabilities, classes) @ np.array(class_to_channel, float)


def localization(scores: Scores) -> pd.DataFrame:
    """Return, by cohort, the tile-level AUROC and rates of tumor detection within simulated tumor slides.

    The reference is the simulation's tumor masks, which no model is trained on. The table is empty without
    masks, or if the main method does not separate tumor from normal tissue.
    """
    bags = scores.bags
    classes = scores.main_model.network.classes
    cache = bags.source.cache
    if cache is None or not (NORMAL in classes or bags.target == TUMOR_TARGET):
        return pd.DataFrame()
    records = {}
    for cohort, slides in bags.slides[bags.slides.tissue == "tumor"].groupby("cohort"):
        masks = [mask for mask in map(cache.read_tumor_mask, slides.itertuples()) if mask is not None]
        if not masks:
            continue
        labels = np.concatenate(masks)
        outputs = np.concatenate([scores.tile_probabilities[slide_index] for slide_index in slides.index])
        normal_probabilities = compute_map_channels(outputs, classes, classes[0], bags.target)[:, 2]
        records[cohort] = {
            "tiles": len(labels),
            "auroc": compute_auroc(labels, 1 - normal_probabilities),
            **compute_classification_rates(labels, is_tumor(outputs, classes, bags.target)),
        }
    return pd.DataFrame.from_dict(records, orient="index")
