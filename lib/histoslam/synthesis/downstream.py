"""Classifiers that are trained on real, synthetic or mixed tiles, and tested on real held-out patients."""

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from histoslam.constants import NORMAL
from histoslam.evaluation.scoring import score
from histoslam.features.encoder import load_pretrained_encoder
from histoslam.mil.bags import Bags
from histoslam.mil.classifier import Classifier
from histoslam.mil.finetune import count_steps_per_epoch, finetune_classifier
from histoslam.mil.methods import DEFAULT_METHOD, Method, Model, finetuned, standard_methods
from histoslam.mil.pooling import soft_score, vote_score
from histoslam.mil.tiles import Tiles
from histoslam.synthesis.experiment import SynthesisPlan
from histoslam.synthesis.generators import load_current_generator
from histoslam.utils.devices import choose_device
from histoslam.utils.io import hash_values, read_json, write_json
from histoslam.utils.parallel import parallel_map
from histoslam.utils.source_hash import get_modified_source_digests

CACHE_VERSION = 2  # part of the key of cached scores
SCORE_COLUMNS = ["class", "method", "patient", "label", "score", "fold", "hospital"]
TRAINING_SET_COLUMNS = ["training_set", "kind", "protocol", "generator", "tiles_per_class", "steps"]


@dataclass(frozen=True)
class TrainingSet:
    """A set of tiles and the protocol for training on it. Result tables store the fields as columns."""

    training_set: str  # its name
    kind: str  # "real", "synthetic" or "mixed"
    protocol: str  # "paper" or "equal_steps" for fine-tuning, or "default" for the default method
    generator: str  # empty for real tiles
    tiles_per_class: int  # in the smallest tumor class
    steps: int  # of fine-tuning; 0 for the default method
    tiles: Tiles

    def train_classifier(self, classes: tuple[str, ...], seed: int) -> Classifier:
        """Return a classifier of `classes` that is fine-tuned on the tiles for `steps` steps.

        As in the paper, all tiles of a class have equal weight, since synthetic ones have no real patient.
        """
        study = self.tiles.cache.study
        classifier_settings = study.settings.synthesis.classifier
        finetune_settings = classifier_settings.finetune.model_copy(update={"steps": self.steps})
        tiles = self.tiles.with_table(self.tiles.table.reset_index(drop=True).assign(weight=1.0))
        encoder = load_pretrained_encoder(study, classifier_settings)
        finetune_seed = int(hash_values(study.settings.seed, "synthesis", seed), 16)
        return finetune_classifier(tiles, classes, encoder, finetune_settings, finetune_seed)


class _NamedTiles(NamedTuple):
    """The tiles of a training set, before a protocol is chosen."""

    name: str
    kind: str
    generator: str
    tiles: Tiles


def training_sets(plan: SynthesisPlan) -> list[TrainingSet]:
    """Return the real, synthetic and mixed training sets of `plan`, each under all three protocols.

    Raises `InputError` if a generator is missing or out of date.
    """
    settings = plan.settings.classifier.finetune
    tile_sets = _build_tile_sets(plan)
    # The paper's classifiers train on tumor tiles only. The default method also uses normal tiles.
    all_tiles = [tile_set.tiles for tile_set in tile_sets]
    tumor_tiles = [tiles[tiles.table["class"] != NORMAL] for tiles in all_tiles]
    class_sizes = [int(tiles.table["class"].value_counts().min()) for tiles in tumor_tiles]
    paper_steps = [
        settings.epochs * count_steps_per_epoch(tiles.table, settings.batch_size) for tiles in tumor_tiles
    ]
    equal_steps = settings.steps or max(paper_steps)
    protocols = {
        "paper": (paper_steps, tumor_tiles),
        "equal_steps": ([equal_steps] * len(tile_sets), tumor_tiles),
        DEFAULT_METHOD: ([0] * len(tile_sets), all_tiles),
    }
    return [
        TrainingSet(
            training_set=tile_set.name,
            kind=tile_set.kind,
            protocol=protocol,
            generator=tile_set.generator,
            tiles_per_class=class_sizes[index],
            steps=step_counts[index],
            tiles=protocol_tiles[index],
        )
        for protocol, (step_counts, protocol_tiles) in protocols.items()
        for index, tile_set in enumerate(tile_sets)
    ]


def _build_tile_sets(plan: SynthesisPlan) -> list[_NamedTiles]:
    """Return the real set, the main generator's sets and mixed set, and the other generators' smallest."""
    sizes = sorted(set(plan.settings.sizes))
    min_size = sizes[0]
    max_size = sizes[-1]
    main_generator, *other_generators = (load_current_generator(plan, recipe) for recipe in plan.recipes)
    real_tiles = plan.recipes[0].tiles.store_resized(plan.settings.image_px)
    tile_sets = [_NamedTiles("real", "real", "", real_tiles)]
    for size in sizes:
        tiles = main_generator.generate_tiles(plan.study, size)
        tile_sets.append(_NamedTiles(f"synthetic {size}", "synthetic", main_generator.name, tiles))

    # The mixed set has every real tile, and synthetic tiles that fill each class up to `max_size`.
    largest_set = tile_sets[-1]
    table = pd.concat([real_tiles.table, largest_set.tiles.table], ignore_index=True)
    is_real = table.index < len(real_tiles)
    is_within_size = table.groupby("class").cumcount() < max_size
    mixed_tiles = Tiles(plan.source, table[is_within_size | is_real])
    tile_sets.append(_NamedTiles(f"mixed {max_size}", "mixed", main_generator.name, mixed_tiles))

    for generator in other_generators:
        base_name = generator.name.removesuffix(f"-fold{plan.fold}")
        tiles = generator.generate_tiles(plan.study, min_size)
        tile_sets.append(
            _NamedTiles(f"synthetic {min_size} ({base_name})", "synthetic", generator.name, tiles)
        )
    return tile_sets


def score_training_sets(plan: SynthesisPlan, sets: list[TrainingSet]) -> pd.DataFrame:
    """Return each held-out patient's score from a classifier of each of `sets` and each seed.

    Two protocols with equal tiles and steps share one training run. The default method has only seed 1.
    """
    run_settings = plan.study.settings.run
    test_bags = _build_bags(plan, plan.test.store_resized(plan.settings.image_px))
    finetuning_runs = [
        (training_set, seed)
        for training_set in sets
        if training_set.protocol != DEFAULT_METHOD
        for seed in range(1, plan.settings.seeds + 1)
    ]
    jobs = {
        _get_run_key(training_set, seed): (training_set, seed, test_bags)
        for training_set, seed in finetuning_runs
    }
    load_pretrained_encoder(plan.study, plan.settings.classifier)  # download once, before the workers start
    # Small networks use a CPU's cores best in parallel processes. Jobs on a GPU run one at a time.
    is_local_cpu = not run_settings.cluster and choose_device(run_settings.device).type == "cpu"
    results = parallel_map(
        _score_finetuned,
        list(jobs.values()),
        description="Training classifiers",
        run_settings=run_settings,
        use_processes=is_local_cpu,
    )
    scores_by_run = dict(zip(jobs, results, strict=True))

    tables = [
        _add_run_columns(scores_by_run[_get_run_key(training_set, seed)], training_set, seed)
        for training_set, seed in finetuning_runs
    ]
    for training_set in sets:
        if training_set.protocol == DEFAULT_METHOD:
            scores = _score_default_method(plan, training_set, test_bags)
            tables.append(_add_run_columns(scores, training_set, seed=1))
    return pd.concat(tables, ignore_index=True)


def _get_run_key(training_set: TrainingSet, seed: int) -> tuple[str, int, int]:
    """Return the values that identify a fine-tuning run, whatever its protocol."""
    return training_set.training_set, training_set.steps, seed


def _add_run_columns(scores: pd.DataFrame, training_set: TrainingSet, seed: int) -> pd.DataFrame:
    columns = {name: getattr(training_set, name) for name in TRAINING_SET_COLUMNS}
    return scores.assign(**columns, seed=seed)


def _build_bags(plan: SynthesisPlan, tiles: Tiles) -> Bags:
    """Return `tiles` as bags, with one slide for each patient and class."""
    table = tiles.table.reset_index(drop=True)
    # Synthetic tiles have no hospital: the column is absent, or NaN in a mixed set.
    hospitals = table.reindex(columns=["hospital"]).hospital.astype(object).fillna("")
    table = table.assign(hospital=hospitals)
    groups = table.groupby(["patient", "class"], sort=False)
    slides = groups.agg(hospital=("hospital", "first"), n_tiles=("tile", "size")).reset_index()
    slides = slides.assign(slide="", fold=plan.fold)
    encoder = load_pretrained_encoder(plan.study, plan.study.settings.training)
    options = plan.study.settings.method_options
    bags = Bags(tiles.source, encoder, plan.target, plan.classes, slides, options, options.seed)
    return bags.with_tiles(tiles.with_table(table.assign(slide_index=groups.ngroup())))


def _score_default_method(plan: SynthesisPlan, training_set: TrainingSet, test_bags: Bags) -> pd.DataFrame:
    """Return the test scores of the default method, trained on `training_set` as a recipient would."""
    bags = _build_bags(plan, training_set.tiles)
    if plan.study.settings.training.recipe == "frozen":
        # Features are cached by tile store, and one store holds the slides of many synthetic patients.
        bags = bags.with_features(bags.tiles.features(bags.encoder))
    model = standard_methods(bags)[DEFAULT_METHOD].fit(bags)
    return score([model], test_bags).table[SCORE_COLUMNS]


def _score_finetuned(training_set: TrainingSet, seed: int, test_bags: Bags) -> pd.DataFrame:
    """Return the test scores of one fine-tuning run, by vote and by mean probability. They are cached."""
    classifier = training_set.train_classifier(test_bags.classes, seed)
    cache_key = hash_values(
        CACHE_VERSION,
        classifier.encoder.key,
        classifier.weight.tolist(),
        test_bags.slides,
        test_bags.tiles.table.store.unique().tolist(),
        *get_modified_source_digests("pooling"),
    )
    cache_path = test_bags.tiles.cache.directory / "scores" / f"{cache_key}.json"
    columns = read_json(cache_path)
    if not columns:
        models = [
            Model(Method("sota", fit=finetuned, pool=vote_score), classifier),
            Model(Method("sota_soft", fit=finetuned, pool=soft_score), classifier),
        ]
        columns = score(models, test_bags).table[SCORE_COLUMNS].to_dict("list")
        write_json(cache_path, columns)
    return pd.DataFrame(columns).astype({"score": float})  # JSON stores NaN as null
