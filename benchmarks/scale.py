"""Time and memory on a very large slide, and on many slides. All are simulated.

python benchmarks/scale.py [large] [many] [paper] [features] [privacy]

`large` needs the demo's model, from `make train`.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import cv2
import h5py
import numpy as np
import psutil
from mosaics import load_tissue_tiles, write_mosaic

import histoslam as hs
from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY
from histoslam.datasets.simulation import example_tissue, write_pyramid
from histoslam.features.encoder import load_pretrained_encoder
from histoslam.preprocessing.batch import build_tiling_jobs
from histoslam.preprocessing.tile_store import encode_jpeg, write_store
from histoslam.utils.io import write_array
from histoslam.wsi.grid import Grid

STUDY = """
[cohorts.a]
slides = "slides"
clinical_table = "labels.csv"
[targets.msi]
column = "MSI"
positive = "1"
negative = "0"
[training]
encoder = "mobilenetv3_small_100.lamb_in1k"
"""


def measure_command(description, *arguments):
    start, peak_bytes = time.perf_counter(), 0
    run = psutil.Popen([sys.executable, "-m", "histoslam", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while run.poll() is None:
        with suppress(psutil.Error):
            peak_bytes = max(
                peak_bytes, sum(child.memory_info().rss for child in [run, *run.children(recursive=True)])
            )
        time.sleep(0.1)
    assert run.returncode == 0
    print(
        f"{description}: {time.perf_counter() - start:.1f} s, {peak_bytes / 1e9:.2f} GB in all processes",
        flush=True,
    )


def measure_large(directory):
    """100,000 × 80,000 px at 40×."""
    write_mosaic(directory / "large.tif", load_tissue_tiles([]), 74, 94, 0.25)
    model = BUNDLED_PROJECT_DIRECTORY / "data/demo/results/msi/model"
    measure_command(
        "One large slide, tiled and mapped",
        "predict",
        model,
        directory / "large.tif",
        "--mpp",
        0.25,
        "--out",
        directory,
    )
    print((directory / "predictions.csv").read_text())


def measure_many(directory):
    """Slides of two tiles each, so that the cost per slide is not hidden by the cost per tile."""
    image, rng = example_tissue(5, 8), np.random.default_rng(0)
    corners = rng.permutation(2048 * 3072)  # distinct: a study refuses slides with the same pixels
    for count in (200, 2000):
        study = directory / str(count)
        for index in range(count):
            y, x = divmod(corners[index], 3072)
            write_pyramid(
                study / f"slides/p{index}.tif", image[y : y + 512, x : x + 1024], 0.5, level_count=2
            )
        (study / "labels.csv").write_text("PATIENT,MSI\n" + "".join(f"p{n},{n % 2}\n" for n in range(count)))
        (study / "study.toml").write_text(STUDY)
        measure_command(f"{count} slides, check", "check", study)
        measure_command(f"{count} slides, all", "run", "all", study)
        measure_command(f"{count} slides, all again", "run", "all", study)
        measure_command(f"{count} slides, report", "run", "report", study)
        print(f"The report: {sum(file.stat().st_size for file in study.glob('report/**/*')) / 1e6:.0f} MB")


def measure_paper(directory):
    """The SLAM paper's 2,297 tumor and 1,281 normal slides, of 1,000 tiles each, from generated features.

    Tiling and embedding are skipped. The files are hard links to 300 distinct ones, to spare the disk.
    """
    rng, slides = np.random.default_rng(0), directory / "slides"
    slides.mkdir()
    rows = [
        (f"p{n}", f"{tissue}{n}", tissue)
        for tissue, count in [("tumor", 2297), ("normal", 1281)]
        for n in range(count)
    ]
    for _, name, _ in rows:
        (slides / f"{name}.svs").write_text(name)
    (directory / "slides.csv").write_text("PATIENT,FILENAME,TISSUE\n" + "\n".join(map(",".join, rows)))
    (directory / "labels.csv").write_text(
        "PATIENT,MSI\n" + "".join(f"p{n},{int(n % 10 == 0)}\n" for n in range(2297))
    )
    settings = STUDY.partition("[training]")[0].replace("[targets", 'slide_table = "slides.csv"\n[targets')
    (directory / "study.toml").write_text(settings)
    study = hs.open_study(directory)
    with write_store(template := directory / "template.zip") as store:
        tile = encode_jpeg(cv2.resize(example_tissue(), (64, 64)), 90)
        for grid_index in range(1000):
            store.add_tile(grid_index, tile)
        grid = Grid(40, 25, 512, mpp=0.5)
        store.write_index(grid, {}, cv2.resize(example_tissue(), grid.make_blank_overview().shape[1::-1]))

    features = study.paths.derived / "features" / load_pretrained_encoder(study, study.settings.training).key
    features.mkdir(parents=True)
    study.paths.get_store_path("").parent.mkdir()
    mixing = rng.standard_normal((64, 2304), np.float32)  # real features are far from independent
    for (_, name), job in build_tiling_jobs(study.inventory).items():
        normal, index = name.startswith("normal"), int(name.lstrip("tumornal"))
        source = directory / f"{normal}{index % (100 if normal else 200)}.npy"
        if not source.exists():
            latent = rng.standard_normal((1000, 64), np.float32) + rng.normal(0, 0.5, 64)
            latent[:, 0] += 3 * (rng.random(1000) < (1 if normal else 0.4))
            latent[:, 1] += not normal and index % 10 == 0
            write_array(
                source,
                (latent @ mixing + 4 * rng.standard_normal((1000, 2304), np.float32)).astype(np.float16),
            )
        (features / f"{job.key}.npy").hardlink_to(source)
        study.paths.get_store_path(job.key).hardlink_to(template)
    measure_command("3,578 slides: QC pictures", "run", "preprocess", directory)
    measure_command(
        "3.6 million tiles: one target, and its figures", "run", "figures", directory, "--targets", "msi"
    )


def measure_features(directory):
    """STAMP's files, of a small cohort and of two with large slides."""
    rng = np.random.default_rng(0)
    for count, tiles, width in [(400, 30, 768), (300, 10_000, 128), (3000, 10_000, 128)]:
        study, noise = directory / f"{count}x{tiles}", rng.standard_normal((tiles, width), np.float32)
        (study / "h5").mkdir(parents=True)
        for index in range(count):
            values = rng.permuted(noise, axis=0) if tiles < 100 else noise
            with h5py.File(study / f"h5/p{index}.h5", "w") as file:
                file["feats"] = (values + rng.standard_normal(width, np.float32) + 0.1 * (index % 2)).astype(
                    "f2"
                )
                file["coords"] = (np.c_[np.divmod(np.arange(tiles), 100)] * 256).astype("f4")
                file.attrs.update(extractor="simulated", unit="um", tile_size_um=256)
        (study / "labels.csv").write_text("PATIENT,MSI\n" + "".join(f"p{n},{n % 2}\n" for n in range(count)))
        (study / "study.toml").write_text(
            STUDY.replace('slides = "slides"', 'features = "h5"').partition("[training]")[0]
        )
        measure_command(f"{count} files of {tiles} tiles and {width} features, all", "run", "all", study)
        measure_command("The same again", "run", "all", study)


def measure_privacy(_):
    """The search for copies at the CGAN paper's size, in noise. The first 1,000 are disguised copies."""
    rng = np.random.default_rng(0)
    training = rng.integers(256, size=(20_000, 32, 32, 3), dtype=np.uint8)
    synthetic = rng.integers(256, size=(150_000, 32, 32, 3), dtype=np.uint8)
    synthetic[:1000] = 0.6 * np.roll(training[:1000, ::-1], 2, axis=2) + 0.4 * synthetic[:1000]
    start = time.perf_counter()
    found_count = (hs.nearest_tiles(synthetic, training).match[:1000] == np.arange(1000)).sum()
    print(f"150,000 against 20,000 tiles: {time.perf_counter() - start:.0f} s; {found_count} of 1,000 found")


if __name__ == "__main__":
    benchmarks = {
        "large": measure_large,
        "many": measure_many,
        "paper": measure_paper,
        "features": measure_features,
        "privacy": measure_privacy,
    }
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as temporary_directory:
            benchmarks[name](Path(temporary_directory))
