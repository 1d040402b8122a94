"""Writing simulated slides in the scanners' formats, and tiling them."""

import cv2
import imagecodecs
import numpy as np
import tifffile

from histoslam.config.schema import Tiling
from histoslam.preprocessing.tile_store import TileStore
from histoslam.preprocessing.tiling import TilingJob, tile_slide
from histoslam.wsi.discovery import SlideFiles


def tile_to_store(path, *, seed=0, mpp=None, fallback_mpp=None, **tiling):
    """Tile the slide at `path` with the `Tiling` options in `tiling`, and return its tile store."""
    source = SlideFiles(path.parent, path.name, (path.name,))
    job = TilingJob(source, source.compute_signatures()[0], Tiling(**tiling), seed, mpp, fallback_mpp)
    tile_slide(job, path.parent / f"{job.key}.zip")
    return TileStore(path.parent / f"{job.key}.zip")


def write_svs(path, image, mpp=0.5, note=""):
    """Write `image` as an Aperio slide. `note` is appended to its header's description."""
    path.parent.mkdir(parents=True, exist_ok=True)
    description = f"Aperio Image Library\n{image.shape[1]}x{image.shape[0]}|MPP = {mpp}{note}"
    tifffile.imwrite(path, image, tile=(256, 256), compression="jpeg", description=description, metadata=None)


def write_dicom(path, image, series, patient="", stored="plain"):
    """Write one level of a DICOM slide, in frames of 512 px: uncompressed, or as RGB JPEG."""
    from pydicom import Dataset, encaps, uid

    height, width = image.shape[:2]
    frames = [image[y : y + 512, x : x + 512] for y in range(0, height, 512) for x in range(0, width, 512)]
    slide, spacing, shared_groups = Dataset(), Dataset(), Dataset()
    spacing.PixelSpacing = [0.0005, 0.0005]
    shared_groups.PixelMeasuresSequence = [spacing]
    slide.update(
        {"SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage, "SOPInstanceUID": f"2.25.{series}.{width}"}
        | {"SeriesInstanceUID": f"2.25.{series}", "PatientID": patient, "NumberOfFrames": len(frames)}
        | {"ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"], "DimensionOrganizationType": "TILED_FULL"}
        | {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "PlanarConfiguration": 0}
        | {"Rows": 512, "Columns": 512, "BitsAllocated": 8, "BitsStored": 8, "HighBit": 7}
        | {"TotalPixelMatrixColumns": width, "TotalPixelMatrixRows": height, "PixelRepresentation": 0}
        | {"SharedFunctionalGroupsSequence": [shared_groups], "PixelData": np.stack(frames).tobytes()}
    )
    slide.ensure_file_meta()
    slide.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if stored == "jpeg":
        slide.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        slide.PixelData = encaps.encapsulate([encode_unmarked_rgb_jpeg(frame) for frame in frames])
    path.parent.mkdir(parents=True, exist_ok=True)
    slide.save_as(path, enforce_file_format=True)


def write_mrxs(path, image):
    """Write a MIRAX slide of one 512 px field, with its data directory."""
    field_jpeg = cv2.imencode(".jpg", image[..., ::-1])[1].tobytes()
    slide_id = "0" * 32
    data_directory = path.with_suffix("")
    data_directory.mkdir(parents=True)
    path.write_bytes(cv2.imencode(".jpg", image[::16, ::16])[1].tobytes())
    (data_directory / "Data0000.dat").write_bytes(field_jpeg)
    pointers = np.array([45, 0, 49, 0, 57, 1, 0, 0, 0, len(field_jpeg), 0], "<i4")
    (data_directory / "Index.dat").write_bytes(b"01.02" + slide_id.encode() + pointers.tobytes())
    sections = {
        "GENERAL": {
            "SLIDE_ID": slide_id,
            "IMAGENUMBER_X": 1,
            "IMAGENUMBER_Y": 1,
            "OBJECTIVE_MAGNIFICATION": 20,
        },
        "HIERARCHICAL": {"HIER_COUNT": 1, "NONHIER_COUNT": 0, "INDEXFILE": "Index.dat", "HIER_0_COUNT": 1}
        | {"HIER_0_NAME": "Slide zoom level", "HIER_0_VAL_0_SECTION": "LEVEL"},
        "DATAFILE": {"FILE_COUNT": 1, "FILE_0": "Data0000.dat"},
        "LEVEL": {"IMAGE_CONCAT_FACTOR": 0, "IMAGE_FILL_COLOR_BGR": 0xFFFFFF, "IMAGE_FORMAT": "JPEG"}
        | {"OVERLAP_X": 0, "OVERLAP_Y": 0, "DIGITIZER_WIDTH": 512, "DIGITIZER_HEIGHT": 512}
        | {"MICROMETER_PER_PIXEL_X": 0.5, "MICROMETER_PER_PIXEL_Y": 0.5},
    }
    lines = [
        [f"[{title}]", *(f"{key}={value}" for key, value in entries.items())]
        for title, entries in sections.items()
    ]
    (data_directory / "Slidedat.ini").write_text("\n".join(line for section in lines for line in section))


def encode_unmarked_rgb_jpeg(image):
    """Return RGB data in a JPEG stream that looks like YCbCr, as Aperio's are."""
    options = {"colorspace": "YCbCr", "outcolorspace": "YCbCr", "subsampling": "444", "level": 95}
    stream = imagecodecs.jpeg8_encode(np.ascontiguousarray(image), **options)
    return stream[:2] + stream[20:]  # without its JFIF marker
