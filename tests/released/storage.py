"""Copying directories into and out of `data/`, which stores each large weights file once, compressed."""

import hashlib
import lzma
import os
import shutil
from pathlib import Path

DATA_DIRECTORY = Path(__file__).with_name("data")
WEIGHTS_DIRECTORY = DATA_DIRECTORY / "weights"
POINTER_SUFFIX = ".sha256"
MIN_COMPRESSED_BYTES = 200_000
# A slide's modification time is part of its tile store key, and git does not preserve it.
MTIME_NS = 1_700_000_000 * 10**9


def store_directory(source, destination):
    """Copy `source`, replacing each large file by a pointer to its content in `WEIGHTS_DIRECTORY`."""
    shutil.copytree(source, destination)
    for path in list(destination.rglob("*")):
        if path.is_file() and path.stat().st_size >= MIN_COMPRESSED_BYTES:
            content = path.read_bytes()
            digest = hashlib.sha256(content).hexdigest()
            WEIGHTS_DIRECTORY.mkdir(exist_ok=True)
            (WEIGHTS_DIRECTORY / f"{digest}.xz").write_bytes(lzma.compress(content))
            path.with_name(path.name + POINTER_SUFFIX).write_text(digest)
            path.unlink()


def restore_file(source, destination):
    """Copy one file, replacing a pointer by its content, and set its modification time to `MTIME_NS`."""
    content = Path(source).read_bytes()
    destination = Path(destination)
    if destination.suffix == POINTER_SUFFIX:
        content = lzma.decompress((WEIGHTS_DIRECTORY / f"{content.decode()}.xz").read_bytes())
        destination = destination.with_suffix("")
    destination.write_bytes(content)
    os.utime(destination, ns=(MTIME_NS, MTIME_NS))


def restore_directory(name, destination):
    """Copy `data/<name>` into `destination` with its original bytes and a fixed modification time."""
    shutil.copytree(DATA_DIRECTORY / name, destination, copy_function=restore_file, dirs_exist_ok=True)
    return destination


def list_names(pattern):
    """Return the sorted paths below `data/` that match `pattern`. Raise if there is none."""
    names = sorted(path.relative_to(DATA_DIRECTORY).as_posix() for path in DATA_DIRECTORY.glob(pattern))
    if not names:
        raise FileNotFoundError(f"{DATA_DIRECTORY}: nothing matches {pattern!r}")
    return names
