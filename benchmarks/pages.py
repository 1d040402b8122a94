"""Putting measured tables into the docs, each between its two markers."""

import re

from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY


def format_markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def _find(page, name):
    path = BUNDLED_PROJECT_DIRECTORY / "docs" / page
    return path, re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", path.read_text(), re.DOTALL)


def read_rows(page, name):
    return [line[2:-2].split(" | ") for line in _find(page, name)[1][1].strip().splitlines()[2:]]


def write_table(page, name, header, rows):
    path, match = _find(page, name)
    path.write_text(
        match.string[: match.start(1)] + f"\n{format_markdown(header, rows)}\n" + match.string[match.end(1) :]
    )
