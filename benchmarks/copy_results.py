"""Copy our figures from result files into docs/claims.md and docs/results.md.

    python benchmarks/copy_results.py DIRECTORY

DIRECTORY has a subdirectory for each file in studies/, in which `make all` has run that file as study.toml.
"""

import sys
from pathlib import Path

import pages
import pandas as pd

from histoslam.plotting.style import METHOD_STYLES
from histoslam.utils.io import read_csv

METHODS = {
    name: METHOD_STYLES[name] for name in sorted(METHOD_STYLES, key=lambda name: name == "default")
}  # ours last
PRIVATE = "Not reproduced: the cohort is private"
OTHER_TASK = "`ebhi`: **not the paper's task**"
NO_NORMAL = "`tcga-crc`: other patients; no normal tissue, so no SLAM"


def read_table(study, name, **filters):
    rows = read_csv(Path(sys.argv[1], study, "results", f"{name}.csv"))
    return rows.loc[(rows[list(filters)] == pd.Series(filters, dtype=object)).all(axis=1)]


def format_interval(row, name="auroc", sign=""):
    value, low, high = (f"{row[name + part]:{sign}.3f}".replace("-", "−") for part in ("", "_low", "_high"))
    if low == "nan":
        return value
    return f"{value} ({low} to {high})" if sign else f"{value} ({low}–{high})"


def make_slam_rows():
    def format_our_result(study, target, evaluation="cv"):
        rows = read_table(study, "metrics", target=target, evaluation=evaluation).set_index("method")
        if evaluation == "cv" and (study, target) in REVIEWS:
            return [
                "[Results](results.md#the-methods-on-the-same-folds)",
                "",
                f"{rows.n.iloc[0]} ({rows.n_positive.iloc[0]})",
            ]
        intervals = [
            format_interval(rows.loc[method]) if method in rows.index else "–" for method in ("sota", "slam")
        ]
        return [*intervals, f"{rows.n.iloc[0]} ({rows.n_positive.iloc[0]})"]

    empty_cells = ["–"] * 3
    return [
        ["Tumor against normal slide", "0.980 (0.975–0.984)", *empty_cells, PRIVATE],
        ["", "", *format_our_result("ebhi", "tumor"), f"{OTHER_TASK}: neoplastic against not, in biopsies"],
        ["Grade", "0.722; 0.751 (0.727–0.774)", *empty_cells, PRIVATE],
        ["", "", *format_our_result("ebhi", "grade"), f"{OTHER_TASK}: high- against low-grade neoplasia"],
        ["Sex, the negative control", "Near 0.50", *format_our_result("tcga-crc", "sex"), NO_NORMAL],
        ["MSI", "0.879; 0.909 (0.888–0.929)", *format_our_result("tcga-crc", "msi"), NO_NORMAL],
        ["BRAF", "0.782; 0.821 (0.786–0.852)", *format_our_result("tcga-crc", "braf"), NO_NORMAL],
        ["KRAS", "0.590; 0.609 (0.579–0.623)", *format_our_result("tcga-crc", "kras"), NO_NORMAL],
        ["MSI, external cohort", "0.865; 0.900 (0.864–0.931)", *empty_cells, PRIVATE],
        [
            "",
            "",
            *format_our_result("tcga-crc", "msi", "external"),
            "`tcga-crc`'s test split: held out, but not external",
        ],
    ]


def make_cgan_rows():
    def format_our_result(name, protocol="paper"):
        runs = read_table("tcga-gan", "msi/synthesis/training_sets", training_set=name, protocol=protocol)
        return [
            format_interval(runs[["auroc", "auroc_low", "auroc_high"]].mean()),
            f"{runs.tiles_per_class.iloc[0]:,}",
        ]

    return [
        ["Real, 4 epochs", "0.742 (0.681–0.854)", "About 10,000", *format_our_result("real")],
        [
            "Real, for longer",
            "0.787 (0.694–0.860)",
            "About 10,000",
            *format_our_result("real", "equal_steps"),
        ],
        [
            "Synthetic, as many as real: `paper` generator",
            "0.710 (0.614–0.753)",
            "10,000",
            *format_our_result("synthetic 500 (paper)"),
        ],
        ["The same: `default` generator", "", "", *format_our_result("synthetic 500")],
        [
            "Synthetic, more: `default` generator",
            "0.743 (0.658–0.801)",
            "75,000",
            *format_our_result("synthetic 2000"),
        ],
        ["Synthetic, other sizes", "No clear gain", "25,000; 100,000", "Not run", ""],
        ["Mixed: `default` generator", "0.777 (0.715–0.821)", "75,000", *format_our_result("mixed 2000")],
        ["Synthetic, from a second cohort", "0.757 (0.707–0.869)", "10,000", PRIVATE, ""],
    ]


def make_test_rows():
    metrics = read_table("tcga-crc", "metrics", evaluation="external").set_index(["target", "method"])
    for target in ("msi", "braf", "kras", "sex"):
        default, gain = (
            metrics.loc[target, "default"],
            read_table("tcga-crc", "comparisons", target=target, evaluation="external").iloc[0],
        )
        values = f"{default.tests_saved:.0%}, {default.rule_out_sensitivity:.0%}"
        scores = (
            format_interval(metrics.loc[target, "sota_soft"]),
            format_interval(default),
            format_interval(gain, "difference", "+"),
        )
        yield [
            target,
            f"{default.n} ({default.n_positive})",
            *scores,
            f"{default.average_precision:.2f}",
            f"{default.brier:.3f}",
            values,
        ]


def make_strata_rows():
    strata = read_csv(Path(sys.argv[1], "tcga-crc/figures/braf_strata.csv")).query("method == 'default'")
    return [
        [row.cohort, row.stratum, f"{row.n} ({row.n_positive})", format_interval(row)]
        for _, row in strata.iterrows()
    ]


REVIEWS = [("tcga-crc", "msi"), ("ebhi", "grade"), ("ebhi", "tumor")]


def make_review_rows(format_cell, name, columns):
    """Yield a row for each method, from one of the review's tables."""
    values = [
        read_table(study, f"{target}/review/{name}", **filters).set_index("method")
        for study, target, filters in columns
    ]
    for method, (label, *_) in METHODS.items():
        if any(method in rows.index for rows in values):
            yield [label, *(format_cell(rows.loc[method]) if method in rows.index else "" for rows in values)]


def format_gain(row):
    return f"{row.auroc:.3f}" + f", {format_interval(row, 'gain', '+')}" * (row.name != "sota_soft")


def make_mixing_rows():
    means = read_table("ebhi", "grade/review/mixing").pivot_table("auroc", "method", "max_share")
    return [
        [METHODS[method][0], *(f"{value:.3f}" for value in means.loc[method])]
        for method in METHODS
        if method in means.index
    ]


def make_hospital_rows():
    summary = read_table("tcga-crc", "msi/review/summary", bags="whole").set_index(["method", "folds_by"])
    for method in ("sota_soft", "attention", "default"):
        by_patient, by_hospital = (summary.loc[method, split] for split in ("patient", "hospital"))
        yield [
            METHODS[method][0],
            f"{by_patient.auroc_within_hospital:.3f}",
            format_interval(by_hospital),
            f"{by_hospital.auroc_within_hospital:.3f}",
        ]


if __name__ == "__main__":
    header = [
        "Experiment",
        "Paper: baseline; SLAM",
        "Our SOTA",
        "Our SLAM",
        "n (positive)",
        "Our data",
    ]
    pages.write_table("claims.md", "slam", header, make_slam_rows())
    if Path(sys.argv[1], "tcga-gan").exists():  # it needs a GPU
        header = ["Training set", "Paper", "Tiles per class", "Ours", "Tiles per class"]
        pages.write_table("claims.md", "cgan", header, make_cgan_rows())

    names = ["TCGA, MSI", "EBHI, grade", "EBHI, neoplastic"]
    for bags in ("equal", "whole"):
        columns = [(*review, {"folds_by": "patient", "bags": bags}) for review in REVIEWS]
        pages.write_table(
            "results.md", bags, ["Method", *names], make_review_rows(format_gain, "summary", columns)
        )
    controls = ["permuted labels", "random features", "tile count"]
    columns = [(*review, {"control": control}) for control in controls[:2] for review in REVIEWS]
    rows = [*make_review_rows(lambda row: f"{row.auroc:.3f}", "controls", columns)]
    counts = [
        read_table(study, f"{target}/review/controls", control=controls[2]).auroc.item()
        for study, target in REVIEWS
    ]
    rows.append(["Tile count alone", "", "", "", *(f"{value:.3f}" for value in counts)])
    pages.write_table(
        "results.md",
        "controls",
        ["Method", *(f"{kind}: {name}" for kind in ("Permuted", "Random") for name in names)],
        rows,
    )
    header = [
        "Target",
        "n (positive)",
        "SOTA, soft",
        "Default",
        "Gain",
        "Average precision",
        "Brier",
        "Rule-out: saved, found",
    ]
    pages.write_table("results.md", "test", header, make_test_rows())
    pages.write_table(
        "results.md", "strata", ["Cohort", "Among", "n (BRAF-positive)", "AUROC"], make_strata_rows()
    )
    pages.write_table(
        "results.md",
        "hospitals",
        ["Method", "Folds by patient, within hospitals", "At unseen hospitals", "The same, within hospitals"],
        make_hospital_rows(),
    )
    shares = [f"{share:.0%}" for share in read_table("ebhi", "grade/review/mixing").max_share.unique()]
    pages.write_table("results.md", "mixing", ["Largest share", *shares], make_mixing_rows())
