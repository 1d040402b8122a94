"""Validation of the files and metadata in a model or generator directory, which may be untrusted."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from histoslam.exceptions import InputError, format_size

MAX_METADATA_BYTES = 10e6
MAX_WEIGHTS_BYTES = 20e9
MAX_CLASS_COUNT = 1000
# Limits on the values of architecture options.
MAX_OPTION_MAGNITUDE = 65_536
MAX_LAYER_COUNT = 256
MAX_OPTION_LENGTH = 64  # items of a list
OPTION_STRING_PATTERN = r"[A-Za-z0-9_]{0,40}"  # excludes paths and URLs


def require_regular_file(directory: Path, name: str, max_bytes: float) -> Path:
    """Return the path of the file `name` in `directory`.

    Raise `InputError` if it is a link to outside `directory`, is not a regular file (it could be a pipe or a
    device), or is larger than `max_bytes`.
    """
    path = directory / name
    if not path.resolve().is_relative_to(directory.resolve()):
        raise InputError(f"{path}: a link to a file outside its directory. Replace the link with the file.")
    if not path.is_file():
        raise InputError(f"{directory}: not a complete model or generator: it has no file {name}.")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path}: larger than the limit of {format_size(max_bytes)}.")
    return path


def read_metadata(directory: Path, name: str, max_format: int) -> dict[str, Any]:
    """Return the content of the JSON file `name` in `directory`.

    Raise `InputError` if the file is missing, unsafe or invalid, or if its `format` exceeds `max_format`.
    """
    path = require_regular_file(directory, name, MAX_METADATA_BYTES)
    try:
        metadata = json.loads(path.read_bytes())
        if metadata["format"] > max_format:
            raise InputError(
                f"{path}: has format {metadata['format']}, which needs a newer histoslam. This version reads "
                f"formats up to {max_format}."
            )
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: damaged ({type(error).__name__}: {error}).") from None
    return metadata


def validate_architecture_options(options: Mapping[str, Any], allowed_names: Collection[str]) -> None:
    """Raise `ValueError` unless all `options` are in `allowed_names` and hold small numbers or identifiers.

    The options are passed to a network's constructor, where they may determine only its shape.
    """
    for name, value in options.items():
        if name not in allowed_names:
            raise ValueError(f"the option {name!r} is not allowed: it does not describe the network's shape")
        max_magnitude = MAX_LAYER_COUNT if re.search("depth|layers|blocks", name) else MAX_OPTION_MAGNITUDE
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) > MAX_OPTION_LENGTH or not all(_is_safe_value(item, max_magnitude) for item in items):
            raise ValueError(f"the option {name!r} has a value that is not allowed: {str(value)[:60]}")


def _is_safe_value(value: object, max_magnitude: int) -> bool:
    """Return whether `value` is None, an identifier, a bounded number, or a short list of bounded numbers."""
    if isinstance(value, str):
        return bool(re.fullmatch(OPTION_STRING_PATTERN, value))
    if isinstance(value, list | tuple):
        return len(value) <= MAX_OPTION_LENGTH and all(_is_bounded(item, max_magnitude) for item in value)
    return value is None or _is_bounded(value, max_magnitude)


def _is_bounded(value: object, max_magnitude: int) -> bool:
    return isinstance(value, int | float) and abs(value) <= max_magnitude
