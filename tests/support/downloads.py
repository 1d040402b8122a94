"""A local HTTP server, and simulated archives for it to serve."""

import io
import re
import threading
import time
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import cv2
import numpy as np

from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY
from support.images import CLASS_COLORS, make_noisy_tile


@contextmanager
def serve_files(files, truncated_count=0, throttled_count=0, supports_ranges=True):
    """Serve `files` on the loopback address. Yield the URL, and each request's file, headers and time.

    The first `throttled_count` responses have status 429, and the next `truncated_count` are truncated.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.split("/")[-2]
            requests.append((name, self.headers, time.monotonic()))
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if supports_ranges else 0
            content = files[name][start:]
            success_status = 206 if start else 200
            self.send_response(429 if len(requests) <= throttled_count else success_status)
            self.send_header("Retry-After", "1")
            self.send_header("Content-Range", f"bytes {start}-{len(files[name]) - 1}/{len(files[name])}")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            is_truncated = len(requests) <= throttled_count + truncated_count
            with suppress(ConnectionError):
                self.wfile.write(content[: len(content) * 3 // 4] if is_truncated else content)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def make_public_archives():
    """Return TRAIN.zip and TEST.zip in the layout of the CGAN paper's, with a few simulated patients."""
    archives = {}
    rng = np.random.default_rng(0)
    for part, patient_count in {"TRAIN": 12, "TEST": 6}.items():
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for index in range(patient_count):
                patient = f"TCGA-{part[1]}{index % 3}-{index:04}"
                slide = f"{patient}-01Z-00-DX1.0f1e2d3c-0000-4000-8000-00000000{index:04}"
                label, class_directory = ("MSI", "MSIH") if index % 2 else ("MSS", "nonMSIH")
                for column in range(4):
                    _, jpeg = cv2.imencode(".jpg", make_noisy_tile(CLASS_COLORS[label], rng, 64))
                    member_name = f"{part}/{class_directory}/{slide}_({column * 1013},2026).jpg"
                    archive.writestr(member_name, jpeg.tobytes())
        archives[f"{part}.zip"] = buffer.getvalue()
    return archives


def make_public_study(url, archives):
    """Return data/tcga-msi/study.toml with `url` and the sizes of `archives`, and without [synthesis]."""
    text = (BUNDLED_PROJECT_DIRECTORY / "data/tcga-msi/study.toml").read_text()
    text = text.replace("https://zenodo.org", url)
    sizes = iter(map(len, archives.values()))
    return re.sub(r"bytes = \d+", lambda _: f"bytes = {next(sizes)}", text).partition("[synthesis]")[0]
