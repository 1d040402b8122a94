"""The call that the viewer shows above a slide."""

import json

import numpy as np
import pytest

from histoslam.viewer import SlideViewer
from support.slide_files import write_svs


@pytest.fixture
def get_viewer_title(tmp_path):
    """A function from a GeoJSON's top-level fields to the HTML above a simulated slide."""

    def get_title(**fields):
        write_svs(tmp_path / "case.svs", np.full((512, 512, 3), 180, np.uint8))
        square = [[0, 0], [256, 0], [256, 256], [0, 256], [0, 0]]
        tile = {"geometry": {"coordinates": [square]}, "properties": {"color": [204, 0, 0]}}
        collection = {"classes": {"MSI": [204, 0, 0]}, "features": [tile]} | fields
        (tmp_path / "case.geojson").write_text(json.dumps(collection))
        return SlideViewer(tmp_path / "case.svs", tmp_path / "case.geojson").children[0].value

    return get_title


def test_viewer_shows_the_reason_for_a_no_call(get_viewer_title):
    assert "No call:</b> too little tumor" in get_viewer_title(format=2, no_call_reason="too little tumor")


def test_viewer_escapes_the_predicted_class(get_viewer_title):
    assert "&lt;i&gt;MSI" in get_viewer_title(format=2, no_call_reason="", predicted_class="<i>MSI")


def test_viewer_opens_a_geojson_of_format_1(get_viewer_title):
    assert get_viewer_title(format=1).endswith("case.geojson.")
