"""The shell commands of the README and the docs, and running them as a user does."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.course import list_documented_blocks

# Patterns of the commands that need more than a project directory.
INSTALL_PATTERN = r"(\.venv/bin/)?pip |python3 -m venv"
CONDA_PATTERN = "conda "
DEVELOPER_PATTERN = "make (test|lint|bench)"
LAB_PATTERN = "make lab"
DEMO_PATTERN = "histoslam init |cd my-study$|make all$|histoslam export data/demo/"


def list_documented_commands(pattern=""):
    """Return the distinct commands of the `sh` blocks that match `pattern`, in order and without comments."""
    lines = [line for block in list_documented_blocks("sh") for line in block.splitlines()]
    commands = dict.fromkeys(re.sub(r"\s+#.*", "", line) for line in lines)
    return [command for command in commands if command and re.match(pattern, command)]


def run_shell(command, directory, virtual_environment=None):
    """Run `command` in `directory` with pip offline, and return the `CompletedProcess`. It must succeed.

    The programs of `virtual_environment` precede those of the tests' own environment.
    """
    search_path = [Path(sys.executable).parent, os.environ["PATH"]]
    if virtual_environment:
        search_path.insert(0, virtual_environment / "bin")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not re.fullmatch("MAKE.*|CONDA_PREFIX.*|STUDY|TARGETS|PYTHONPATH", name)
    }
    environment |= {
        "PATH": os.pathsep.join(map(str, search_path)),
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as build_isolation = false
    }
    process = subprocess.run(
        ["bash", "-ec", command], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, f"{command}\n{process.stdout[-2000:]}\n{process.stderr[-4000:]}"
    return process
