"""The declared dependencies exclude the releases that are known to fail."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement

from histoslam.config.paths import BUNDLED_PROJECT_DIRECTORY

PYPROJECT = tomllib.loads((BUNDLED_PROJECT_DIRECTORY / "pyproject.toml").read_text())
PIP_DEPENDENCIES = PYPROJECT["project"]["dependencies"]
APPLE_SILICON = {"sys_platform": "darwin", "platform_machine": "arm64"}
# The PyPI name, the conda-forge name, a version that fails, and one that works.
VERSIONS = [
    ("pygments", "pygments", "3.0.0", "2.21.1"),
    ("jupyter-client", "jupyter_client", "8.9.1", "8.10.0"),
]


def is_allowed(declarations, name, version):
    """Return whether the `declarations` that apply to Apple silicon allow `version` of `name`."""
    return all(
        version in requirement.specifier
        for requirement in map(Requirement, declarations)
        if requirement.name == name and (not requirement.marker or requirement.marker.evaluate(APPLE_SILICON))
    )


@pytest.mark.parametrize(("pypi_name", "conda_name", "failing", "working"), VERSIONS)
def test_failing_release_is_excluded(pypi_name, conda_name, failing, working):
    environment_text = (BUNDLED_PROJECT_DIRECTORY / "environment.yml").read_text()
    conda_dependencies = re.findall(r"^  - ([\w-]+[<>]\S+)", environment_text, re.MULTILINE)
    for declarations, name in [(PIP_DEPENDENCIES, pypi_name), (conda_dependencies, conda_name)]:
        assert not is_allowed(declarations, name, failing)
        assert is_allowed(declarations, name, working)


def test_apple_silicon_requires_torch_2_11():
    assert not is_allowed(PIP_DEPENDENCIES, "torch", "2.10.0")
    assert is_allowed(PIP_DEPENDENCIES, "torch", "2.11.0")
