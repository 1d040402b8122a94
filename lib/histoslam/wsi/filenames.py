"""Parsing slide names and TCGA barcodes, and matching files to the rows of a slide table."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from histoslam.utils.text import normalize_id

SLIDE_SUFFIXES = (
    *(".svs", ".tif", ".tiff", ".ndpi", ".vms", ".vmu", ".scn"),
    *(".mrxs", ".svslide", ".bif", ".czi", ".avs", ".dcm", ".qptiff", ".btf", ".tf2", ".tf8"),
)
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".jp2")
# Scanner formats that OpenSlide does not read.
UNSUPPORTED_SUFFIXES = (
    ".vsi",
    ".isyntax",
    ".i2syntax",
    ".lif",
    ".nd2",
    ".kfb",
    ".sdpc",
    ".zif",
    ".mds",
    ".tmap",
)
FEATURE_SUFFIXES = (".h5", ".pt")  # STAMP's and CLAM's tables name a slide by its feature file
KNOWN_SUFFIXES = (*SLIDE_SUFFIXES, *IMAGE_SUFFIXES, *UNSUPPORTED_SUFFIXES, *FEATURE_SUFFIXES, ".ome")
TILE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff")
UUID_SUFFIX_PATTERN = re.compile(r"\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", re.IGNORECASE)
TILE_COORDINATE_PATTERN = re.compile(r"(?P<slide>.*)_\((?P<x>\d+)(\.\d+)?, ?(?P<y>\d+)(\.\d+)?\)")
# Tile names without coordinates. The group of each alternative is the slide's name.
TILE_NAME_PATTERN = re.compile(r"blk-[A-Z]+-(.+)|(.+)-blk-.*|(.+)_tile.*|(.+)_[^_]*|(.+)\.[^.]*")
BARCODE_PATTERN = re.compile(
    r"(?P<patient>TCGA-\w\w-\w{4})-(?P<sample_code>\d\d)[A-Z]?(?![A-Z\d])"
    r"(?:-\d\d-(?:(?P<frozen>[TBM]S)|DX)\w)?",
    re.IGNORECASE,
)
PATIENT_ID_PATTERN = re.compile(r"TCGA-(?P<site_code>\w\w)-\w{4}", re.IGNORECASE)
# TCGA gives an institution one site code for each cancer study. This file lists the codes of each
# institution, from the NCI's table of tissue source sites, with variant spellings of a name merged.
INSTITUTIONS_PATH = Path(__file__).with_name("tcga_institutions.json")
TISSUES = {"0": "tumor", "1": "normal"}  # by the first digit of the sample code


def strip_suffixes(name: str) -> str:
    """Return `name` without its known extensions, such as both of `.ome.tif`. Other dots are preserved."""
    while name.lower().endswith(KNOWN_SUFFIXES):
        name = name[: name.rindex(".")]
    return name


def extract_slide_name(tile_name: str) -> str:
    """Return the slide's name in a tile's file name, which may follow any of the Kather lab's patterns."""
    stem = tile_name.rpartition(".")[0]
    if match := TILE_COORDINATE_PATTERN.match(stem):
        return match["slide"]
    if match := TILE_NAME_PATTERN.fullmatch(stem):
        return next(group for group in match.groups() if group)
    return stem


def normalize_slide_name(filename: str) -> str:
    """Return the form in which slide names are compared: a normalized POSIX path without extensions."""
    return normalize_id(strip_suffixes(filename.replace("\\", "/").removeprefix("./")))


def make_short_names(paths: Sequence[str]) -> list[str]:
    """Return the file name of each path without extensions, or the whole path if that name is not unique."""
    names = [strip_suffixes(PurePosixPath(path).name) for path in paths]
    counts = Counter(map(normalize_id, names))
    return [
        name if counts[normalize_id(name)] == 1 else path for name, path in zip(names, paths, strict=True)
    ]


class SlideNameMatcher:
    """Matches paths on disk to `filenames`, as a table lists them. Names match whole: `S1` is not `S10`."""

    def __init__(self, filenames: Iterable[str]) -> None:
        self.normalized_names = set(map(normalize_slide_name, filenames))
        self._names_by_basename: dict[str, set[str]] = {}
        for name in self.normalized_names:
            basename = PurePath(name).name
            for variant in (basename, UUID_SUFFIX_PATTERN.sub("", basename)):
                self._names_by_basename.setdefault(variant, set()).add(name)

    def find_first_matches(self, paths: Iterable[str]) -> set[str]:
        """Return the result of `find_matches` for the first of `paths` that has any match."""
        for path in paths:
            if matches := self.find_matches(path):
                return matches
        return set()

    def find_matches(self, relative_path: str) -> set[str]:
        """Return the normalized names that match `relative_path` best: several if the table is ambiguous."""
        parts = normalize_slide_name(relative_path).split("/")
        for start in range(len(parts)):
            path = "/".join(parts[start:])
            for variant in (path, UUID_SUFFIX_PATTERN.sub("", path)):
                if variant in self.normalized_names:
                    return {variant}
        # The table's name can be longer than the path: it has a UUID, or another machine's directories.
        candidates = self._names_by_basename.get(parts[-1], set())
        return {name for name in candidates if name.endswith("/" + "/".join(parts))} or candidates


class Barcode(NamedTuple):
    """The parts of a TCGA sample or slide barcode."""

    text: str
    patient: str
    tissue: str  # "tumor", "normal", or "" for a control sample
    is_frozen: bool


def parse_barcode(name: str) -> Barcode | None:
    """Return the first TCGA barcode in `name`, or None if it has none."""
    match = BARCODE_PATTERN.search(name)
    if not match:
        return None
    tissue = TISSUES.get(match["sample_code"][0], "")
    return Barcode(match[0], match["patient"], tissue, is_frozen=bool(match["frozen"]))


def get_site_code(patient: str) -> str | None:
    """Return the tissue source site code in the id `patient`, or None if it is not a TCGA id."""
    match = PATIENT_ID_PATTERN.match(patient)
    return match["site_code"].upper() if match else None


def resolve_hospital(patient: str, hospital: str) -> str:
    """Return the institution of `patient` if `hospital` is their site code; otherwise `hospital`."""
    code = get_site_code(patient)
    if code is None or hospital.strip().upper().removeprefix("TCGA-") != code:
        return hospital
    return _load_institutions().get(code, hospital)


@cache
def _load_institutions() -> dict[str, str]:
    """Return the institution of each site code, in upper case like every hospital's name."""
    codes_by_institution = json.loads(INSTITUTIONS_PATH.read_text("utf-8"))
    return {code: name.upper() for name, codes in codes_by_institution.items() for code in codes.split()}
