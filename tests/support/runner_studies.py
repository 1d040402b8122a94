"""Studies shared by the quick and end-to-end tests of the runner and the commands."""

from histoslam.datasets.simulation import write_pyramid
from support.images import simulate_tissue
from support.studies import write_study

# Spaces, braces, quotes and an accent, which a shell, `str.format` or generated code could mishandle.
SPECIAL_DIRECTORY_NAME = "my {étude} 'one'"
MINIMAL_EVALUATION = "[evaluation]\nbootstraps = 100"
SIMULATED_COHORTS = """
[cohorts.a]
simulated = { patients = 8, seed = 2 }
covariates = ["AGE"]
[cohorts.b]
role = "external"
simulated = { patients = 4, seed = 2, lab = "b" }
[tiling]
tile_px = 128
max_tiles = 8
"""


def make_special_directory(parent):
    """Create and return a subdirectory of `parent` whose name is `SPECIAL_DIRECTORY_NAME`."""
    directory = parent / SPECIAL_DIRECTORY_NAME
    directory.mkdir()
    return directory


def write_study_with_unscaled_slide(directory):
    """Write a study of two slides. The header of the second, "no scale", has no resolution."""
    write_pyramid(directory / "in/good.tif", simulate_tissue(1, 2), 0.5)
    write_pyramid(directory / "in/no scale.tif", simulate_tissue(1, 2, seed=1), None)
    write_study(directory, '[cohorts.a]\nslides = "in"')


def read_files(directory):
    """Return the content of every file below `directory`, by its relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_user_files(directory, names):
    """Write the text "user data" to each of the relative paths in `names`."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("user data")


def read_backups(directory, name):
    """Return the content of every backup of the file `name` in the study `directory`."""
    return [path.read_bytes() for path in directory.glob(f"results/replaced/*/{name}")]
