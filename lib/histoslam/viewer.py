"""A notebook widget that shows a slide with its heatmap. Each pan or zoom reads only the visible region."""

import base64
import html
import io
import math
from pathlib import Path
from typing import Any

import ipyleaflet
import ipywidgets
import numpy as np
from PIL import Image, ImageDraw

from histoslam.constants import RESEARCH_ONLY_NOTICE
from histoslam.exceptions import InputError
from histoslam.utils.io import read_json
from histoslam.wsi.filenames import SlideNameMatcher
from histoslam.wsi.fingerprint import hash_scan
from histoslam.wsi.reader import Pyramid

HEIGHT_PX = 520
ASPECT_RATIO = 1.4  # the widget's assumed width over its height, for the initial zoom
HEATMAP_SIZE_PX = 2048  # of the overlay image's longer edge
INITIAL_OPACITY = 0.4
FULL_ZOOM = 12  # the zoom level at which a screen pixel is a slide pixel


class SlideViewer(ipywidgets.VBox):
    """A zoomable slide with its heatmap as an overlay, its call, an opacity slider and a legend."""

    def __init__(self, slide: str | Path, geojson: str | Path) -> None:
        """Open the file `slide`, and the file `geojson` that `predict` wrote for it.

        Raise `InputError` if either cannot be read, or if `geojson` belongs to another slide.
        """
        slide, geojson = Path(slide), Path(geojson)
        try:
            self.pyramid = Pyramid(slide)
        except InputError as error:
            raise InputError(f"{slide}: {error}.") from None
        collection = _read_geojson(geojson)
        boxes, max_corner = _locate_tiles(collection, self.pyramid)
        is_out_of_bounds = (boxes[:, 0] >= max_corner).any()
        if not _is_heatmap_of(collection, slide) or is_out_of_bounds:
            raise InputError(f"{geojson}: is the map of {collection['slide']}, and not of {slide}.")

        left, top = boxes[:, 0].min(axis=0)
        right, bottom = boxes[:, 1].max(axis=0)
        tissue_bounds = _to_leaflet_bounds(left, top, right, bottom)
        heatmap_url = _to_data_url(_draw_heatmap(collection, boxes), "png")
        self.overlay = ipyleaflet.ImageOverlay(
            url=heatmap_url, bounds=tissue_bounds, opacity=INITIAL_OPACITY, pane="map"
        )
        self.view = ipyleaflet.ImageOverlay(url="", bounds=tissue_bounds)
        initial_scale = HEIGHT_PX / max((right - left) / ASPECT_RATIO, bottom - top)
        zoom = max(FULL_ZOOM + math.floor(math.log2(initial_scale)), 0)
        self.map = ipyleaflet.Map(
            layers=[self.view, self.overlay],  # in place of the base map, which would be fetched from the web
            panes={"map": {"zIndex": 450}},
            crs=ipyleaflet.projections.Simple,
            center=np.mean(tissue_bounds, axis=0).tolist(),
            zoom=zoom,
            min_zoom=max(zoom - 1, 0),
            max_zoom=FULL_ZOOM + 1,
            scroll_wheel_zoom=True,
            layout={"height": f"{HEIGHT_PX}px"},
        )
        self._show_region(left, top, right, bottom, zoom=zoom)
        self.map.observe(self._on_bounds_change, "bounds")

        opacity_slider = ipywidgets.FloatSlider(INITIAL_OPACITY, min=0, max=1, step=0.05, description="Map")
        ipywidgets.jslink((opacity_slider, "value"), (self.overlay, "opacity"))
        title = ipywidgets.HTML(_format_title(slide, geojson, collection))
        legend = ipywidgets.HTML(_format_legend(collection))
        super().__init__([title, self.map, ipywidgets.HBox([opacity_slider, legend])])

    def _on_bounds_change(self, change: dict[str, Any]) -> None:
        (south, west), (north, east) = np.array(change["new"]) * 2**FULL_ZOOM
        self._show_region(west, -north, east, -south, zoom=self.map.zoom)

    def _show_region(self, left: float, top: float, right: float, bottom: float, *, zoom: float) -> None:
        """Read and display a region, given in level-0 pixels, at the resolution of the level `zoom`."""
        width, height = self.pyramid.slide.dimensions
        region = np.clip([left, top, right, bottom], 0, [width, height, width, height])
        x_min, y_min, x_max, y_max = region.astype(int).tolist()
        downsample = round(2 ** max(FULL_ZOOM - zoom, 0))
        column_count = (x_max - x_min) // downsample
        row_count = (y_max - y_min) // downsample
        if min(column_count, row_count) < 1:
            return
        image = self.pyramid.read_grid_image(
            x_min,
            y_min,
            column_count,
            row_count,
            tile_size_px=downsample,
            output_tile_px=1,
            downsample=downsample,
        )
        with self.view.hold_sync():
            self.view.url = _to_data_url(Image.fromarray(image), "jpeg")
            self.view.bounds = _to_leaflet_bounds(
                x_min, y_min, x_min + column_count * downsample, y_min + row_count * downsample
            )


def _read_geojson(path: Path) -> dict[str, Any]:
    """Return the upgraded feature collection at `path`. Raise `InputError` if it is missing or empty."""
    collection = read_json(path)
    if not collection:
        raise InputError(f"{path}: no such file. Run `histoslam predict` on the slide first.")
    if not collection.get("features"):
        raise InputError(f"{path}: holds no tiles with slide coordinates.")
    return _upgrade_geojson(collection, path)


def _upgrade_geojson(collection: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return `collection`, which was read from `path`, with defaults for what earlier formats lack."""
    defaults = {
        "slide": path.stem,
        "scan": "",
        "simulated": False,
        "no_call_reason": "",
        "predicted_class": "",
        "origin": "bounds",
    }
    return defaults | collection


def _locate_tiles(collection: dict[str, Any], pyramid: Pyramid) -> tuple[np.ndarray, np.ndarray]:
    """Return each tile's top-left and bottom-right corner in level-0 pixels, and the limit of x and y."""
    polygons = [tile["geometry"]["coordinates"][0] for tile in collection["features"]]
    boxes = np.array([(polygon[0], polygon[2]) for polygon in polygons])
    if collection["origin"] == "level_0":  # other tools also tile outside the scanned area
        return boxes, np.array(pyramid.slide.dimensions)
    bounds_origin, bounds_size = np.split(np.array(pyramid.header.bounds), 2)
    return boxes + bounds_origin, bounds_origin + bounds_size


def _is_heatmap_of(collection: dict[str, Any], slide: Path) -> bool:
    """Return whether `collection` describes `slide`: by its pixels' digest if it has one, else by name."""
    if collection["scan"]:
        return bool(collection["scan"] == hash_scan(slide))
    names = [slide.name, slide.parent.name]  # a DICOM slide is named after its directory
    return bool(SlideNameMatcher([collection["slide"]]).find_first_matches(names))


def _draw_heatmap(collection: dict[str, Any], boxes: np.ndarray) -> Image.Image:
    """Return an image of the bounding box of `boxes`, with each tile's color and otherwise transparent."""
    top_left = boxes[:, 0].min(axis=0)
    width, height = boxes[:, 1].max(axis=0) - top_left
    scale = HEATMAP_SIZE_PX / max(width, height)
    image = Image.new("RGBA", (round(width * scale), round(height * scale)))
    canvas = ImageDraw.Draw(image)
    for box, tile in zip(boxes, collection["features"], strict=True):
        corners = ((box - top_left) * scale).ravel().tolist()
        canvas.rectangle(corners, tuple(tile["properties"]["color"]))
    return image


def _to_data_url(image: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _to_leaflet_bounds(left: float, top: float, right: float, bottom: float) -> list[list[float]]:
    """Return a region in level-0 pixels as Leaflet's south-west and north-east corners."""
    bounds: list[list[float]] = (np.array([[-bottom, left], [-top, right]]) / 2**FULL_ZOOM).tolist()
    return bounds


def _format_title(slide: Path, geojson: Path, collection: dict[str, Any]) -> str:
    """Return HTML with the file names, and the no-call reason or the predicted class, if there is one."""
    title = f"<b>{html.escape(slide.name)}</b>, with the map {html.escape(geojson.name)}."
    if collection["simulated"]:
        title += " Its model was trained on <b>simulated</b> data."
    if reason := collection["no_call_reason"]:
        title += f'<br><b style="color: #b00020">No call:</b> {html.escape(str(reason))}.'
    elif predicted_class := collection["predicted_class"]:
        title += f"<br>Predicted class: <b>{html.escape(str(predicted_class))}</b>."
    return title


def _format_legend(collection: dict[str, Any]) -> str:
    """Return HTML with each class's color, and the research-only notice."""
    entries = [
        f'<span style="color: rgb{tuple(map(int, color))}">■</span> {html.escape(name)}'
        for name, color in collection["classes"].items()
    ]
    return " &nbsp; ".join([*entries, f"<small>{RESEARCH_ONLY_NOTICE}</small>"])
