"""Real JupyterLab on the loopback address, for the end-to-end tests."""

import os
import secrets
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import nbformat
import psutil

from histoslam.commands.init import init_project
from histoslam.utils.io import write_json


@contextmanager
def open_jupyterlab(browser, directory, notebook=""):
    """Run `make lab` in `directory`, and yield a browser page that shows it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    jupyter_directories = {
        f"JUPYTER{name}_DIR": directory / f".{name}" for name in ("_CONFIG", "_DATA", "_RUNTIME")
    }
    server = {"allow_root": True, "ip": "127.0.0.1", "port": port}
    config = {"ServerApp": server, "LabApp": {"open_browser": False}, "IdentityProvider": {"token": token}}
    write_json(jupyter_directories["JUPYTER_CONFIG_DIR"] / "jupyter_server_config.json", config)
    # The user has a broken kernel of the same name, which must not be the one that starts.
    foreign_kernel = {"argv": ["false"], "display_name": "Another Python", "language": "python"}
    write_json(jupyter_directories["JUPYTER_DATA_DIR"] / "kernels/python3/kernel.json", foreign_kernel)
    environment = (
        os.environ
        | {name: str(path) for name, path in jupyter_directories.items()}
        | {"JUPYTER_PREFER_ENV_PATH": "0"}
    )
    make_process = psutil.Popen(["make", "lab"], cwd=directory, env=environment, stderr=subprocess.DEVNULL)
    try:
        for _ in range(300):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(45_000)
        url_path = f"lab/tree/{notebook}" if notebook else ""
        page.goto(f"http://127.0.0.1:{port}/{url_path}?token={token}")
        page.get_by_text("| Idle").wait_for()
        yield page
    finally:
        for process in [*make_process.children(recursive=True), make_process]:
            with suppress(psutil.Error):
                process.kill()
        make_process.wait()


@contextmanager
def run_cell_in_jupyterlab(browser, directory, source, name="a.ipynb"):
    """Yield a page of JupyterLab in which a cell with `source` was run."""
    init_project(directory)
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)], metadata=kernel)
    nbformat.write(notebook, directory / name)
    with open_jupyterlab(browser, directory, name) as page:
        page.locator(".jp-Notebook .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        yield page
