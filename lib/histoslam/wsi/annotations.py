"""Tumor annotations from QuPath, ImageScope, ASAP and slideflow, and the tiles that lie inside them."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import shapely
from shapely.affinity import scale, translate

from histoslam.exceptions import InputError, format_list
from histoslam.utils.tables import read_table
from histoslam.utils.text import THOUSANDS_PATTERN, normalize_header, normalize_id, read_bytes, read_text
from histoslam.wsi.discovery import SlideFiles, walk_directory
from histoslam.wsi.filenames import SlideNameMatcher, normalize_slide_name
from histoslam.wsi.grid import Grid

VERSION = 2  # part of the tile store key of every annotated slide
OUTLINE_SUFFIXES = (".geojson", ".json", ".csv", ".xml")
FORMAT_DESCRIPTIONS = {".csv": "a table of outlines", ".xml": "ImageScope's or ASAP's XML"}
IMAGESCOPE_ELLIPSE_TYPE = "2"
IMAGESCOPE_LINE_TYPES = ("3", "4", "5")
EXCLUDED = "excluded"
CANCER_PATTERN = "tumou?r|cancer|[ck]ar[cz]inom|sarcoma|melanoma|lymphoma|neoplas|malign|metasta"
# The first pattern that matches a region's label wins, so "tumor necrosis" and "non-tumor" are not tumor.
CATEGORY_PATTERNS = {
    EXCLUDED: r"exclu|ignor|art[ei]fa[ck]t|ne[ck]ro|out ?of ?focus|\b(fold|pen|ink|blur|hole)s?\b",
    "not tumor": rf"\b(non?|not|kein|peri|para|extra) ?({CANCER_PATTERN})"
    rf"|({CANCER_PATTERN}) ?(free|frei|bed|negative$)"
    r"|stroma(?!l tumo)|\bnormal|benign|adjacent|lymphocyt|immune|^(muscle|adipose|fat|mucosa)\b",
    "tumor": CANCER_PATTERN,
    "unlabeled": r"^(none|null|nan|unclassified|default|roi|region|annotation|layer|polygon)?"
    r" ?(group)? ?\d*$",
}
PARSE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    SyntaxError,
    shapely.errors.ShapelyError,
)


class Region(NamedTuple):
    """One annotated area of a slide."""

    shape: shapely.Geometry  # in OpenSlide's level-0 pixels
    class_name: str  # its class, group or layer; a derived class is written "Tumor: Invasive"
    name: str = ""  # free text


def find_outlines(
    directory: Path, slides: Iterable[SlideFiles], skipped_paths: Sequence[Path]
) -> Mapping[SlideFiles, Path]:
    """Return the annotation file below `directory` that is named after each slide, where one exists.

    Directories in `skipped_paths` are not searched. Raises `InputError` if several files match one slide.
    """
    files_by_name = defaultdict(list)
    for prefix, names in walk_directory(directory, skipped_paths, OUTLINE_SUFFIXES):
        for name in names:
            file = prefix + name
            if _is_annotation_file(directory / file):
                files_by_name[normalize_slide_name(file.rpartition(".")[0])].append(file)
    matcher = SlideNameMatcher(files_by_name)
    paths = {}
    for slide in slides:
        matched_names = matcher.find_first_matches([slide.name, *slide.aliases])
        files = [file for name in matched_names for file in files_by_name[name]]
        if len(files) > 1:
            raise InputError(
                f"{directory}: {format_list(sorted(files))} all outline {slide.name}. Keep only one file."
            )
        if files:
            paths[slide] = directory / files[0]
    return paths


def _is_annotation_file(path: Path) -> bool:
    """Return False for the unrelated XML files that scanners write beside their slides."""
    if path.suffix.lower() != ".xml":
        return True
    with path.open("rb") as file:
        return b"Annotations" in file.read(4096).replace(b"\0", b"")


def compute_tumor_mask(
    path: Path, grid: Grid, grid_indices: np.ndarray, tumor_classes: Collection[str] = ()
) -> np.ndarray:
    """Return whether the center of each tile at `grid_indices` lies in tumor, and in no excluded region.

    `path` is the annotation file, and `tumor_classes` are further class names that count as tumor.
    Raises `InputError` if the file is invalid or has no tumor region.
    """
    regions = read_regions(path, (grid.left, grid.top))
    if not regions:
        raise InputError(f"{path}: holds no outline that encloses an area")
    shapes = defaultdict(list)
    for region in regions:
        shapes[classify_region(region, tumor_classes)].append(region.shape)
    tumor_shapes = shapes["tumor"]
    if not (tumor_shapes or shapes["other"] or shapes["not tumor"]):
        tumor_shapes = shapes["unlabeled"]  # in a file without classes, every region is tumor
    if not tumor_shapes:
        labels = sorted({region.class_name or region.name for region in regions})
        raise InputError(
            f"{path}: has outlines of the classes {labels}, "
            "and none is 'Tumor'. If one is, list it in the cohort's tumor_classes"
        )
    center_tree = shapely.STRtree(shapely.points(grid.get_corners(grid_indices) + grid.side / 2))
    benign_tree = shapely.STRtree(shapes["not tumor"])

    def find_tiles_inside(shape: shapely.Geometry) -> np.ndarray:
        return center_tree.query(shape, predicate="intersects")

    is_tumor = np.zeros(len(grid_indices), bool)
    for tumor_shape in tumor_shapes:
        # Of two overlapping regions, the smaller is more specific, such as normal glands inside a tumor.
        benign_tiles: list[int] = []
        for benign_shape in benign_tree.geometries[benign_tree.query(tumor_shape)]:
            if benign_shape.area < tumor_shape.area:
                benign_tiles.extend(find_tiles_inside(benign_shape))
        is_tumor[np.setdiff1d(find_tiles_inside(tumor_shape), benign_tiles)] = True
    for excluded_shape in shapes[EXCLUDED]:
        is_tumor[find_tiles_inside(excluded_shape)] = False
    return is_tumor


def classify_region(region: Region, tumor_classes: Collection[str] = ()) -> str:
    """Return the category of `region`: a key of `CATEGORY_PATTERNS`, or "other" for an unknown class.

    A label in `tumor_classes` is tumor. The region's free-text name is used only if it has no class.
    """
    for label, default in [(region.class_name, "other"), (region.name, "unlabeled")]:
        if normalize_header(label) in map(normalize_header, tumor_classes):
            return "tumor"
        words = re.sub(r"[\W_]+", " ", normalize_id(label)).strip()
        matches = (category for category, pattern in CATEGORY_PATTERNS.items() if re.search(pattern, words))
        category = next(matches, default)
        if category != "unlabeled":
            return category
    return "unlabeled"


def read_regions(path: Path, origin: tuple[int, int]) -> list[Region]:
    """Return the regions in the annotation file `path` that have a positive area.

    `origin` is the top left corner of the scanned area, to which QuPath's coordinates are relative.
    Raises `InputError` if the file cannot be parsed.
    """
    suffix = path.suffix.lower()
    try:
        if suffix == ".csv":
            regions = list(_read_csv_regions(path))
        elif suffix == ".xml":
            root = ElementTree.fromstring(read_bytes(path))
            parse_xml = _parse_asap if root.tag.startswith("ASAP") else _parse_imagescope
            regions = list(parse_xml(root))
        else:
            relative_regions = _parse_geojson(json.loads(read_text(path)))
            regions = [region._replace(shape=translate(region.shape, *origin)) for region in relative_regions]
        regions = [region._replace(shape=shapely.make_valid(region.shape)) for region in regions]
    except PARSE_ERRORS as error:
        expected_format = FORMAT_DESCRIPTIONS.get(suffix, "GeoJSON")
        raise InputError(f"{path}: not {expected_format} ({type(error).__name__}: {error})") from None
    return [region for region in regions if region.shape.area > 0]


def _make_polygon(points: Any) -> shapely.Polygon:
    """Return the polygon through `points`, which is empty for fewer than three."""
    return shapely.Polygon(points if len(points) >= 3 else None)


def _read_csv_regions(path: Path) -> Iterator[Region]:
    """Yield the polygons of a table in slideflow's format, which has one row for each vertex."""
    table = read_table(path, ["X_base", "Y_base"], ["roi_name", "label"])
    points = _parse_csv_points(path, table.rows[["X_base", "Y_base"]])
    # A polygon ends at a repeated header, or where the name or label changes. A blank repeats the last value.
    attributes = table.rows.reindex(columns=["label", "roi_name"], fill_value="")
    sections = pd.Series(np.searchsorted(table.repeated_headers, points.index), points.index)
    names = attributes.roi_name.map(normalize_id).replace("", None)
    names = names.groupby(sections).ffill().fillna("")
    labels = attributes.label.map(normalize_header).replace("", None)
    labels = labels.groupby([sections, names]).ffill().fillna("")
    polygon_keys = pd.concat([sections, names, labels], axis=1)
    is_first_vertex = (polygon_keys != polygon_keys.shift()).any(axis=1)
    for _, vertices in points.groupby(is_first_vertex.cumsum()):
        line_number = vertices.index[0]
        class_name, name = attributes.loc[line_number]
        if len(vertices) < 3 and (class_name or name):
            raise InputError(
                f"{path}, line {line_number}: the region {name or class_name!r} has fewer than three points"
            )
        yield Region(_make_polygon(vertices.to_numpy(float)), class_name, name)


def _parse_csv_points(path: Path, texts: pd.DataFrame) -> pd.DataFrame:
    """Return the coordinates in `texts` as numbers, accepting decimal commas. `path` is for errors."""
    points = texts.apply(lambda column: pd.to_numeric(column.str.replace(",", "."), errors="coerce"))
    invalid_lines = points.index[~np.isfinite(points.to_numpy(float)).all(axis=1)]
    if len(invalid_lines):
        raise InputError(f"{path}, line {invalid_lines[0]}: X_base and Y_base must be numbers")
    comma_texts = [text for text in texts.to_numpy().flat if "," in text]
    if comma_texts and pd.Series(comma_texts).str.fullmatch(THOUSANDS_PATTERN).all():
        raise InputError(
            f"{path}: the comma in {comma_texts[0]} may be a thousands separator. "
            "Save the file without such separators"
        )
    return points


def _parse_xml_points(vertices: Iterable[ElementTree.Element]) -> np.ndarray:
    """Return the attributes X and Y of each vertex, accepting decimal commas."""
    return np.array([[float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"] for vertex in vertices])


def _parse_imagescope(root: ElementTree.Element) -> Iterator[Region]:
    """Yield the regions of ImageScope's XML. A layer's name, or else its attributes, give their class."""
    for layer in root.iter("Annotation"):
        attributes = layer.findall("Attributes/Attribute")
        texts = [attribute.get("Value") or attribute.get("Name") for attribute in attributes]
        class_name = layer.get("Name") or " ".join(text for text in texts if text and text != "Description")
        for region in layer.iter("Region"):
            points = _parse_xml_points(region.iter("Vertex"))
            if region.get("Type") == IMAGESCOPE_ELLIPSE_TYPE and len(points) == 2:
                # The points are opposite corners of the bounding box.
                unit_circle = shapely.Point(points.mean(axis=0)).buffer(1)
                radii = np.ptp(points, axis=0) / 2
                shape = scale(unit_circle, *radii)
            elif region.get("Type") in IMAGESCOPE_LINE_TYPES:
                shape = shapely.Polygon()
            else:
                shape = _make_polygon(points)
            is_negative = region.get("NegativeROA", "0") != "0"
            yield Region(shape, EXCLUDED if is_negative else class_name, region.get("Text", ""))


def _parse_asap(root: ElementTree.Element) -> Iterator[Region]:
    """Yield the regions of ASAP's XML. A region's group is its class."""
    for region in root.iter("Annotation"):
        if region.get("Type", "Polygon") in ("Polygon", "Rectangle", "Spline"):
            vertices = sorted(region.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
            group = region.get("PartOfGroup", "")
            class_name = EXCLUDED if group == "_2" else group  # the convention of the CAMELYON data sets
            yield Region(_make_polygon(_parse_xml_points(vertices)), class_name, region.get("Name", ""))


def _parse_geojson(node: Any, class_name: str = "", name: str = "") -> Iterator[Region]:
    """Yield the regions of a collection, a feature, a geometry or QuPath's plain list of features.

    `class_name` and `name` are inherited from the parent of `node`.
    """
    if isinstance(node, list):
        for child in node:
            yield from _parse_geojson(child, class_name, name)
    elif node["type"] in ("Polygon", "MultiPolygon"):
        yield Region(shapely.force_2d(shapely.geometry.shape(node)), class_name, name)
    else:
        properties = {key.lower(): value for key, value in (node.get("properties") or {}).items()}
        raw_class = (
            properties.get("classification")
            or properties.get("class")
            or properties.get("label")
            or class_name
        )
        if isinstance(raw_class, dict):
            raw_class = raw_class.get("names") or raw_class.get("name", "")
        class_name = ": ".join(raw_class) if isinstance(raw_class, list) else str(raw_class)
        children = node.get("features") or node.get("geometries") or node.get("geometry") or []
        yield from _parse_geojson(children, class_name, str(properties.get("name") or name))
