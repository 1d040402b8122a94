"""Running the `histoslam` command."""

import re
import subprocess
import sys

from histoslam.cli import main


def run_cli(capsys, *arguments):
    """Run the command in this process, and return its exit status and all that it printed."""
    capsys.readouterr()
    status = main(list(map(str, arguments)))
    return status, "".join(capsys.readouterr())


def run_cli_process(*arguments, **options):
    """Run the command in a subprocess, and return the `CompletedProcess`."""
    command = [sys.executable, "-m", "histoslam", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def get_executed_notebooks(process):
    """Return the titles of the notebooks that `process` ran. It must have exited with status 0."""
    assert process.returncode == 0, process.stderr
    return re.findall(r"^== (\S+)", process.stdout, re.MULTILINE)
