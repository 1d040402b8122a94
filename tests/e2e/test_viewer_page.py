"""The slide viewer in real JupyterLab."""

from playwright.sync_api import expect

from histoslam.predict import predict
from support.jupyterlab import run_cell_in_jupyterlab
from support.runner_studies import MINIMAL_EVALUATION, make_special_directory
from support.studies import MSI_TARGET, preprocess_study, train_target

COHORT = "[cohorts.a]\nsimulated = { patients = 15, seed = 3 }\n[tiling]\ntile_px = 128\nmax_tiles = 8"
SLIDE_WIDTH_PX = 12 * 512


def measure_zoom(overlay):
    """Return screen pixels per slide pixel. The overlay spans nearly the whole width of the slide."""
    return overlay.bounding_box()["width"] / SLIDE_WIDTH_PX


def test_viewer_shows_the_map_and_reloads_tissue_on_zoom(
    tmp_path_factory, tmp_path, training_config, browser
):
    study_directory = make_special_directory(tmp_path_factory.mktemp("viewer"))
    train_target(
        preprocess_study(study_directory, COHORT, MSI_TARGET, training_config, MINIMAL_EVALUATION), "msi"
    )
    slide = next(study_directory.glob("derived/simulated/a-*/slides/a-015-T.tif"))
    assert predict(study_directory / "results/msi/model", [slide], tmp_path).status.tolist() == ["ok"]

    source = f"from histoslam.viewer import SlideViewer\nSlideViewer({str(slide)!r}, 'a-015-T.geojson')"
    with run_cell_in_jupyterlab(browser, tmp_path, source) as page:
        tissue_image = page.locator(".leaflet-overlay-pane img")
        overlay = page.locator(".leaflet-map-pane > div > img[src*='png']")
        expect(overlay).to_be_visible(timeout=120_000)
        assert 0.05 < measure_zoom(overlay) < 0.13

        for _ in range(4):
            previous_source = tissue_image.get_attribute("src")
            page.locator(".leaflet-control-zoom-in").click()
            expect(tissue_image).not_to_have_attribute("src", previous_source, timeout=60_000)
        page.wait_for_timeout(500)
        assert measure_zoom(overlay) > 0.8
        # The tissue is read again at this zoom level, and not upscaled.
        assert tissue_image.evaluate("image => image.naturalWidth / image.width") > 0.45
        expect(page.get_by_text("For research use only")).to_be_visible()
        expect(page.get_by_text("Its model was trained on simulated data")).to_be_visible()
