"""A replacement for `Figure.savefig` that skips layout and rendering."""

from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo


def save_blank_figure(figure, file, *, metadata=None, dpi=100, **_):
    """Write a small white PNG with `metadata` and `dpi`, or a PDF if `file` is a path with that suffix."""
    image = Image.new("RGB", (8, 8), "white")
    if isinstance(file, Path) and file.suffix == ".pdf":
        image.save(file, creationDate=None, modDate=None, title=None)
        return
    text_chunks = PngInfo()
    for name, value in (metadata or {}).items():
        text_chunks.add_text(name, value)
    image.save(file, "PNG", pnginfo=text_chunks, dpi=(dpi, dpi))
