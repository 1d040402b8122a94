"""Exporting synthetic patients as a cohort with a data card. An export contains no real patient's id."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from histoslam.constants import NORMAL, RESEARCH_ONLY_NOTICE
from histoslam.exceptions import InputError, suggest_match
from histoslam.mil.tiles import Tiles
from histoslam.preprocessing.batch import sanitize_file_name
from histoslam.preprocessing.tile_store import open_store
from histoslam.synthesis.experiment import SynthesisPlan
from histoslam.synthesis.generators import TrainedGenerator, load_current_generator
from histoslam.synthesis.privacy import Auditor
from histoslam.utils.io import format_json, list_visible_entries, write_csv

EXPORT_FORMAT = 2  # format 1 has only tiles: no patients, tables or membership attack in feature space
MAX_TILES_PER_CLASS = 250_000
EXPORTED_TILING_SETTINGS = {"tile_um", "normalize", "stain_fit"}
EXPORTED_TRAINING_SETTINGS = {"recipe", "encoder", "input_px"}
EXPORTED_METADATA_KEYS = (
    "target",
    "architecture",
    "image_px",
    "tile_um",
    "simulated",
    "n_patients",
    "n_tiles",
    "iteration",
)


def export_synthetic_cohort(
    plan: SynthesisPlan,
    output_directory: str | Path,
    *,
    per_class: int = 1000,
    generator: str | None = None,
    keep_near_copies: bool = False,
) -> dict[str, Any]:
    """Generate `per_class` tiles of each class, audit them, write them as a cohort, and return its data card.

    `generator` is a recipe's name, by default the main one's. Near copies of training tiles are withheld
    unless `keep_near_copies` is set. Raises `InputError` if the generator is unknown or out of date,
    `per_class` is out of range, or `output_directory` is not empty.
    """
    output_directory = Path(output_directory).resolve()
    recipes = {recipe.name: recipe for recipe in plan.every_recipe}
    name = generator or plan.recipes[0].name
    if name not in recipes:
        raise InputError(f"{plan.study.file}: no generator {name!r}.{suggest_match(name, recipes)}")
    if not 1 <= per_class <= MAX_TILES_PER_CLASS:
        raise InputError(f"--per-class is {per_class}, but must be from 1 to {MAX_TILES_PER_CLASS:,}.")
    if output_directory.exists() and (
        not output_directory.is_dir() or list_visible_entries(output_directory)
    ):
        raise InputError(f"{output_directory}: not an empty directory. Export to a new or empty one.")

    trained_generator = load_current_generator(plan, recipes[name])
    auditor = Auditor(plan, recipes[name])
    generated_tiles = trained_generator.generate_tiles(plan.study, per_class, "export")
    audit, audited_table, _ = auditor.audit_tiles(generated_tiles)
    exported_table = audited_table if keep_near_copies else audited_table[~audited_table.near_copy]
    withheld_count = len(audited_table) - len(exported_table)
    data_card = _build_data_card(trained_generator, exported_table, withheld_count, audit)

    # Files are staged beside the output directory, so that an error while writing leaves it empty.
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".export") as temporary_directory:
        staging_directory = Path(temporary_directory) / "set"
        staging_directory.mkdir()
        write_synthetic_cohort(plan, Tiles(plan.source, exported_table), data_card, staging_directory)
        (staging_directory / "data_card.json").write_text(format_json(data_card), encoding="utf-8")
        (staging_directory / "DATA_CARD.md").write_text(_format_data_card(data_card), encoding="utf-8")
        output_directory.mkdir(exist_ok=True)
        for entry in list(staging_directory.iterdir()):
            shutil.move(entry, output_directory / entry.name)
    return data_card


def get_class_directory_names(classes: Sequence[str]) -> dict[str, str]:
    """Return a valid, visible directory name for each class."""
    return {class_name: sanitize_file_name(class_name).lstrip(".") or "class" for class_name in classes}


def write_synthetic_cohort(
    plan: SynthesisPlan, tiles: Tiles, data_card: dict[str, Any], directory: Path
) -> None:
    """Write `tiles` as JPEG files in a subdirectory for each class, with `patients.csv` and `study.toml`.

    Each synthetic patient has one slide, with the same name.
    """
    patient_indices = pd.factorize(tiles.table.patient)[0]
    table = tiles.table.assign(slide=[f"synthetic-{index + 1:06}" for index in patient_indices])
    class_directories = {name: directory / data_card["folders"][name] for name in table["class"].unique()}
    for class_directory in class_directories.values():
        class_directory.mkdir()
    indices_in_slide = table.groupby("slide").cumcount()
    for (store_path, tile_index), class_name, slide, index_in_slide in zip(
        tiles.get_locations(), table["class"], table.slide, indices_in_slide, strict=True
    ):
        tile_path = class_directories[class_name] / f"{slide}_{index_in_slide + 1:02}.jpg"
        tile_path.write_bytes(open_store(store_path).read_jpeg(tile_index))

    slides = table.drop_duplicates("slide")
    patients = pd.DataFrame(
        {
            "PATIENT": slides.slide,
            "FILENAME": slides.slide,
            "TISSUE": (slides["class"] == NORMAL).map({True: "normal", False: "tumor"}),
            "LABEL": slides["class"].replace(NORMAL, ""),
        }
    )
    write_csv(patients, directory / "patients.csv")
    (directory / "study.toml").write_text(_format_study_file(plan, data_card), encoding="utf-8")


def _format_study_file(plan: SynthesisPlan, data_card: dict[str, Any]) -> str:
    """Return the `study.toml` with which a recipient trains on the export."""
    settings = plan.study.settings
    cohort = {
        "tiles": ".",
        "slide_table": "patients.csv",
        "clinical_table": "patients.csv",
        "normalized": True,
        "tile_um": data_card["tile_um"],
        "from_simulated": True if data_card["simulated"] else None,
    }
    if len(plan.classes) == 2:
        positive_class, negative_class = plan.classes
        classes = {"positive": [positive_class], "negative": [negative_class]}
    else:
        classes = {f"classes.{_to_toml(class_name)}": [class_name] for class_name in plan.classes}
    # Real slides must be preprocessed like the training tiles, and resized to the generator's resolution.
    tiling = settings.tiling.model_dump(include=EXPORTED_TILING_SETTINGS) | {"tile_px": data_card["image_px"]}
    training = settings.training.model_dump(include=EXPORTED_TRAINING_SETTINGS, exclude_unset=True)
    is_local_encoder = settings.training.encoder.startswith("local-dir:")
    sections: dict[str, dict[str, Any]] = {
        "cohorts.synthetic": cohort,
        f"targets.{_to_toml(plan.target)}": {"column": "LABEL", **classes},
        "tiling": tiling,
        "training": {} if is_local_encoder else training,
    }
    lines = ['# Synthetic patients: see DATA_CARD.md. Add a real cohort, with role = "external", to test on.']
    for section_name, section in sections.items():
        lines += ["", f"[{section_name}]"]
        lines += [f"{key} = {_to_toml(value)}" for key, value in section.items() if value is not None]
    return "\n".join(lines) + "\n"


def _to_toml(value: object) -> str:
    """Return a string, number, boolean or list as a TOML value. For these types, TOML's syntax is JSON's."""
    return json.dumps(value, ensure_ascii=False)


def _build_data_card(
    generator: TrainedGenerator, exported_table: pd.DataFrame, withheld_count: int, audit: dict[str, Any]
) -> dict[str, Any]:
    """Return the content of `data_card.json`. `exported_table` has a row for each exported tile."""
    metadata = generator.metadata
    class_tables = {name: exported_table[exported_table["class"] == name] for name in metadata["classes"]}
    return {
        "format": EXPORT_FORMAT,
        "use": RESEARCH_ONLY_NOTICE,
        **{key: metadata[key] for key in EXPORTED_METADATA_KEYS},
        "folders": get_class_directory_names(metadata["classes"]),
        "tiles": {name: len(table) for name, table in class_tables.items()},
        "patients": {name: table.patient.nunique() for name, table in class_tables.items()},
        "withheld": withheld_count,
        "near_copies_included": int(exported_table.near_copy.sum()),
        "audit": audit,
        "collapsed": metadata["history"][-1]["collapsed"],
    }


def _format_attack_auroc(audit: dict[str, Any], attack: str) -> str:
    """Return the AUROC of a membership attack, with its interval."""
    return f"{audit[f'{attack}_auroc']:.2f} ({audit[f'{attack}_low']:.2f}–{audit[f'{attack}_high']:.2f})"


def _format_data_card(data_card: dict[str, Any]) -> str:
    """Return the text of `DATA_CARD.md`."""
    audit = data_card["audit"]
    source = "real patients' slides"
    if data_card["simulated"]:
        source = "simulated slides, which show no real biology"
    scale = f", covering {data_card['tile_um']:g} µm," if data_card["tile_um"] else ""
    collapse_warning = ""
    if data_card["collapsed"]:
        collapse_warning = "\n**The generator collapsed: its tiles repeat one another.**\n"
    class_list = "\n".join(
        f"- `{directory_name}/`: {data_card['tiles'][class_name]:,} tiles of "
        f"{data_card['patients'][class_name]:,} synthetic patients"
        for class_name, directory_name in data_card["folders"].items()
    )
    return f"""# Synthetic H&E tiles: `{data_card["target"]}`

{data_card["use"]}

These {data_card["image_px"]} px tiles{scale} were sampled from a conditional GAN (histoslam, architecture
`{data_card["architecture"]}`, {data_card["iteration"]:,} iterations).
It was trained on {data_card["n_tiles"]:,} tiles of {data_card["n_patients"]:,} patients, from {source}.
A tile's class is the class on which the generator was conditioned.
{collapse_warning}
{class_list}

A file's name starts with its synthetic patient, who corresponds to no real one. With histoslam, `make all`
trains on this directory's `study.toml`. Its cross-validation measures only how distinct the synthetic classes
are: test the model on real patients, with `histoslam evaluate`.

## Privacy audit: {audit["audit"]}

The audit ran on all {audit["n_synthetic"]:,} sampled tiles, before any was withheld.

| Test | Result | Without memorization |
|---|---|---|
| Copies of a training tile | {audit["n_copies"]} | 0 |
| Near-copies | {audit["near_copy_share"]:.1%} | {audit["held_out_share"]:.1%}, as in held-out patients |
| Membership by thumbnails, AUROC (95% interval) | {_format_attack_auroc(audit, "membership")} | 0.50 |
| Membership by an encoder's features | {_format_attack_auroc(audit, "feature_membership")} | 0.50 |

Near-copies withheld: {data_card["withheld"]:,}. Near-copies included: {data_card["near_copies_included"]:,}.

The audit tries a few attacks, and a stronger one may succeed. It gives no guarantee that a patient cannot
be recognized. Share this set only as the consent and approvals for the source slides allow.
"""
