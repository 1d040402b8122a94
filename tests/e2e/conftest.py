"""Browsers for the end-to-end tests."""

import shutil
import socket

import pytest


@pytest.fixture
def browser():
    """Real Chromium."""
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("Chromium is not installed")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def firefox(tmp_path):
    """Real Firefox, through Mozilla's own driver: Playwright drives only a build of its own."""
    marionette = pytest.importorskip("marionette_driver.marionette")  # it needs Python 3.12 or older
    if not (path := shutil.which("firefox-esr")):
        pytest.skip("Firefox is not installed")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    driver = marionette.Marionette(port=port, bin=path, headless=True, gecko_log=str(tmp_path / "gecko.log"))
    driver.start_session()
    yield driver
    driver.quit(in_app=False)
    driver.cleanup()
