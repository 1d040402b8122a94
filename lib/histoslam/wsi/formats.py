"""Recognizing slide formats, and explaining why a file cannot be read as a slide."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import openslide
import tifffile

from histoslam.wsi.filenames import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES

WHOLE_SLIDE_SOP_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
# The DICOM encodings, as (transfer syntax, photometric interpretation), that need OpenSlide 4.0.1.
MISDECODED_DICOM_ENCODINGS = {
    ("1.2.840.10008.1.2.4.50", "RGB"),  # JPEG
    ("1.2.840.10008.1.2.4.90", "YBR_ICT"),  # lossless JPEG 2000
    ("1.2.840.10008.1.2.4.91", "YBR_ICT"),  # JPEG 2000
}
LAST_DICOM_TAG = 0x00280004  # PhotometricInterpretation. Later fields can take seconds to parse
VIPS_HINT = "Convert it with libvips: vips tiffsave IN OUT.tif --tile --pyramid --compression jpeg --Q 90"
EXPORT_HINT = "Convert it to a tiled RGB TIFF, with the scanner's software or QuPath's export as OME-TIFF"
MAX_TESTED_BLOCKS = 100
MICROMETERS_PER_UNIT = {"µm": 1, "μm": 1, "um": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}


class DicomHeader(NamedTuple):
    """The DICOM fields that group files into slides and identify their encoding. Missing ones are ""."""

    sop_class: str = ""
    series_uid: str = ""
    patient: str = ""
    transfer_syntax: str = ""
    photometric_interpretation: str = ""


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file.

    Archives often store these without an extension, or under a dotted UID. Such files are recognized by
    their magic bytes.
    """
    if not path.is_file() or path.suffix[1:].isalpha():
        return path.suffix.lower() in (".dcm", ".dicom")
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def read_dicom_header(path: Path) -> DicomHeader:
    """Return the header of the DICOM file `path`, with empty fields if it cannot be read."""
    from pydicom.filereader import read_partial  # slow to import, and few cohorts need it

    try:
        with path.open("rb") as file:
            dataset = read_partial(file, stop_when=lambda tag, *_: tag > LAST_DICOM_TAG)
        return DicomHeader(
            sop_class=str(dataset.file_meta.get("MediaStorageSOPClassUID", "")),
            series_uid=str(dataset.get("SeriesInstanceUID", "")),
            patient=str(dataset.get("PatientID", "")),
            transfer_syntax=str(dataset.file_meta.get("TransferSyntaxUID", "")),
            photometric_interpretation=str(dataset.get("PhotometricInterpretation", "")),
        )
    except Exception:  # a damaged file can raise almost any exception; tiling reports it later
        return DicomHeader()


def get_unsupported_format_error(path: Path) -> str:
    """Return the error message for a plain image, or a scanner format that OpenSlide does not read."""
    # These texts and their hints are hashed into the key of the preprocess stage: rewording one reruns it.
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return f"a plain {path.suffix[1:].upper()} picture. A slide must be tiled. {VIPS_HINT}"
    return f"OpenSlide does not read the format {path.suffix.lower()}. {EXPORT_HINT}"


def get_unreadable_slide_error(path: Path, error: object) -> str:
    """Return the cause and remedy for a file that OpenSlide cannot open, or of which many reads fail.

    `error` is quoted if no more specific cause is found.
    """
    if path.suffix.lower() in IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES:
        return get_unsupported_format_error(path)
    try:
        with path.open("rb") as file:
            if not file.read(1):
                return "OpenSlide cannot read it: the file is empty"
    except OSError as os_error:
        return f"it cannot be opened ({os_error.strerror})"
    if path.suffix.lower() == ".mrxs" and not (path.with_suffix("") / "Slidedat.ini").exists():
        problem = "lacks Slidedat.ini" if path.with_suffix("").is_dir() else "is missing"
        return (
            f"its data directory {path.stem}/ {problem}. It must be beside {path.name}, under the same name"
        )
    with suppress(Exception), tifffile.TiffFile(path) as tiff:  # other formats can raise any exception
        if tiff_error := _get_tiff_error(tiff):
            return tiff_error
    return f"OpenSlide cannot read it ({error}). Check that it opens in other programs. {EXPORT_HINT}"


def _get_tiff_error(tiff: tifffile.TiffFile) -> str | None:
    """Return an error message if the first page of `tiff` is missing, truncated, untiled or damaged."""
    if not len(tiff.pages):
        return "truncated or damaged: its TIFF image directory is missing. Copy it again"
    page = tiff.pages.first
    if np.max(np.add(page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
        return "truncated: the file ends before its pixel data does. Copy it again"
    if not page.is_tiled:
        return f"a TIFF that is not tiled. {VIPS_HINT}"
    if page.compression in tifffile.TIFF.DECOMPRESSORS:
        block_indices = np.flatnonzero(page.databytecounts)
        step = len(block_indices) // MAX_TESTED_BLOCKS + 1
        for block_index in block_indices[::step].tolist():
            tiff.filehandle.seek(page.dataoffsets[block_index])
            content = tiff.filehandle.read(page.databytecounts[block_index])
            try:
                page.decode(content, block_index, jpegtables=page.jpegtables)
            except RuntimeError:  # the base class of every codec's exception
                return "damaged: many of its blocks cannot be decoded. Copy it again"
    return None


def get_color_decoding_error(path: Path, slide: openslide.OpenSlide) -> str | None:
    """Return an error message if OpenSlide would decode `slide`, opened from `path`, in wrong colors."""
    if slide.properties["openslide.vendor"] == "dicom" and _get_openslide_version() < (4, 0, 1):
        header = read_dicom_header(path)
        if (header.transfer_syntax, header.photometric_interpretation) in MISDECODED_DICOM_ENCODINGS:
            return (
                f"OpenSlide {openslide.__library_version__} gives this kind of DICOM wrong colors. "
                'Run: pip install "openslide-bin>=4.0.1"'
            )
    pixels_element = _find_ome_pixels_element(slide)
    channels = [] if pixels_element is None else pixels_element.findall("{*}Channel")
    if len(channels) > 1 and all(channel.get("SamplesPerPixel", "1") == "1" for channel in channels):
        with tifffile.TiffFile(path) as tiff:
            if tiff.pages.first.samplesperpixel == 1:
                return (
                    f"OpenSlide reads only one of its {len(channels)} separate channels, as grayscale. "
                    "If they are red, green and blue, save it again as interleaved RGB"
                )
    return None


def _get_openslide_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", openslide.__library_version__)[:3]))


def read_ome_mpp(slide: openslide.OpenSlide) -> tuple[float, ...] | None:
    """Return the µm per pixel in x and y from an OME-TIFF header, which OpenSlide ignores, or None."""
    pixels_element = _find_ome_pixels_element(slide)
    if pixels_element is None:
        return None
    try:
        return tuple(
            float(pixels_element.attrib[f"PhysicalSize{axis}"])
            * MICROMETERS_PER_UNIT[pixels_element.get(f"PhysicalSize{axis}Unit", "µm")]
            for axis in "XY"
        )
    except (KeyError, ValueError):
        return None


def _find_ome_pixels_element(slide: openslide.OpenSlide) -> ElementTree.Element | None:
    """Return the `Pixels` element of the slide's OME-XML header, or None if it has none."""
    description = slide.properties.get("tiff.ImageDescription", "")
    with suppress(ElementTree.ParseError):
        if description.rstrip().endswith("OME>"):
            return ElementTree.fromstring(description).find("{*}Image/{*}Pixels")
    return None
