"""Bags of simulated features, held in memory."""

from dataclasses import replace

import numpy as np
import pandas as pd

from histoslam.config.schema import Review
from histoslam.constants import NORMAL
from histoslam.features.cache import CachedFeatures
from histoslam.features.encoder import load_pretrained_encoder
from histoslam.mil.bags import Bags

CLASSES = ("MSI", "MSS")


def make_synthetic_bags(study, labels, slide_means, *, tile_counts=8, hospitals="A", rng=None):
    """Return bags of the target "msi", assigned to folds, with one slide for each of `labels`.

    A tile's features are its slide's row of `slide_means` plus standard normal noise from `rng`. The i-th
    tumor slide and the i-th slide labeled `NORMAL` both belong to patient i. `tile_counts` and `hospitals`
    are scalars, or have one value per slide. `study` supplies only the settings and the encoder.
    """
    rng = rng or np.random.default_rng(0)
    slides = pd.DataFrame({"class": labels, "n_tiles": tile_counts, "hospital": hospitals, "cohort": "a"})
    slides["tissue"] = np.where(slides["class"] == NORMAL, "normal", "tumor")
    slides["patient"] = slides.groupby("tissue").cumcount().map("p{:03}".format)
    slides["slide"] = slides["store"] = slides.patient + "-" + slides.tissue
    tile_means = np.repeat(slide_means, slides.n_tiles, axis=0)
    features = (tile_means + rng.normal(size=tile_means.shape)).astype(np.float32)
    options = study.settings.method_options
    encoder = load_pretrained_encoder(study, options.training)
    bags = Bags(
        CachedFeatures(study), encoder, "msi", CLASSES, slides, options, options.seed, cohort_name="a"
    )
    return bags.dealt().with_features(features)


def with_repeat_count(bags, repeat_count):
    """Return `bags` with the setting `review.repeats` equal to `repeat_count`."""
    options = bags.options.model_copy(update={"review": Review(repeats=repeat_count)})
    return replace(bags, options=options)
