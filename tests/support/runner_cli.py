"""The `histoslam` command with an executor other than papermill.

In a subprocess: `python -m support.runner_cli EXECUTOR ARGUMENT...`
"""

import os
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

from histoslam.cli import main
from histoslam.commands import run
from support import executors
from support.cli import run_cli


def replace_executor(executor):
    """Return a context manager in which `histoslam run` uses `executor`."""
    return patch.object(run, "run_pipeline", partial(run.run_pipeline, executor=executor))


def run_goal_in_cli(capsys, *arguments, executor):
    """Run `histoslam run` in this process, and return its exit status and all that it printed."""
    with replace_executor(executor):
        return run_cli(capsys, "run", *arguments)


def make_process_options(*arguments, executor):
    """Return the `args` and `env` of a subprocess for `histoslam run`. `executor` is from `executors`."""
    search_path = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    return {
        "args": [sys.executable, "-m", __name__, executor.__name__, "run", *map(str, arguments)],
        "env": os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
    }


if __name__ == "__main__":
    with replace_executor(getattr(executors, sys.argv[1])):
        sys.exit(main(sys.argv[2:]))
