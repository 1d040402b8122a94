"""`histoslam init` and `lab`: creating a project directory outside a checkout, and opening JupyterLab."""

import os
import sys
from pathlib import Path

from histoslam.config.paths import (
    BUNDLED_PROJECT_DIRECTORY,
    PROJECT_RECORD_NAME,
    find_project_directory,
    is_unmodified_copy,
)
from histoslam.exceptions import InputError
from histoslam.utils.io import hash_file, read_json, write_bytes, write_json

PROJECT_RECORD_FORMAT = 1
INTERPRETER_FILE_NAME = ".histoslam-python"  # holds the path of the Python that the Makefile uses
PROJECT_FILE_GLOBS = ("Makefile", "notebooks/*.ipynb", "data/*/study.toml", "docs/*.md", "figures/readme/*")
GITIGNORE_TEXT = f"{INTERPRETER_FILE_NAME}\n.ipynb_checkpoints/\n/data/*/*\n!/data/*/study.toml\n/figures/\n"
# JupyterLab would otherwise query the web for news, extensions and updates.
OFFLINE_LAB_OPTIONS = (
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
)


def init_project(directory: Path) -> list[str]:
    """Copy the bundled project files to `directory`, and return the names of those that the user modified.

    Unmodified copies from an earlier release are updated, and modified files are not touched.
    Raise `InputError` if `directory` is a checkout of histoslam.
    """
    if (directory / "lib" / "histoslam").is_dir():
        raise InputError(
            f"{directory}: a checkout of histoslam, which needs no init. Choose another directory."
        )
    digests_by_name = read_json(directory / PROJECT_RECORD_NAME).get("files", {})
    modified_names = []
    for pattern in PROJECT_FILE_GLOBS:
        for source in sorted(BUNDLED_PROJECT_DIRECTORY.glob(pattern)):
            name = source.relative_to(BUNDLED_PROJECT_DIRECTORY).as_posix()
            destination = directory / name
            if not destination.exists() or is_unmodified_copy(directory, name):
                write_bytes(destination, source.read_bytes())
            if hash_file(destination) == hash_file(source):
                digests_by_name[name] = hash_file(source)
            else:
                modified_names.append(name)
    if not (directory / ".gitignore").exists():
        write_bytes(directory / ".gitignore", GITIGNORE_TEXT.encode())
    write_bytes(directory / INTERPRETER_FILE_NAME, os.fsencode(sys.executable))
    write_json(directory / PROJECT_RECORD_NAME, {"format": PROJECT_RECORD_FORMAT, "files": digests_by_name})
    return modified_names


def open_lab(options: list[str]) -> None:
    """Replace this process with JupyterLab, showing the overview notebook, with this interpreter as kernel.

    `options` are passed to JupyterLab. Raise `InputError` outside a project directory.
    """
    project_directory = find_project_directory()
    if not project_directory:
        raise InputError(
            f"{Path.cwd()}: has no notebooks. Run `histoslam init DIR`, and change to that directory."
        )
    os.chdir(project_directory)
    # JUPYTER_PATH is searched first, so this `python3` kernel takes precedence over another environment's.
    search_paths = [str(Path(sys.prefix) / "share" / "jupyter")]
    if user_search_path := os.environ.get("JUPYTER_PATH"):
        search_paths.append(user_search_path)
    environment = os.environ | {"JUPYTER_PATH": os.pathsep.join(search_paths)}
    start_page_option = "--LabApp.default_url=/lab/tree/notebooks/00_overview.ipynb"
    command = [sys.executable, "-m", "jupyterlab", start_page_option, *OFFLINE_LAB_OPTIONS, *options]
    os.execve(sys.executable, command, environment)
