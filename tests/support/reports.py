"""A study with a report and a supplement, built from the real notebooks without a kernel."""

import base64
import io
from contextlib import redirect_stdout

import nbformat
from IPython.core.formatters import DisplayFormatter

from histoslam.pipeline.runner import read_study_notebook
from histoslam.utils.io import write_bytes
from support.notebooks import run_source
from support.runner_studies import MINIMAL_EVALUATION
from support.studies import MSI_TARGET, replace_text, write_study
from support.tile_cohorts import write_tile_cohort

LABELS = ["MSI", "MSS", "MSS"] * 7
DISPLAY_NAMES = 'name = "Mismatch <repair>"\nclass_names = { MSI = "deficient", MSS = "proficient" }'
SUPPLEMENT_FIGURE_TITLES = [
    "Calls",
    "Every target and method",
    "Patients and slides",
    "ROC curves",
    "Tiles per slide",
    "Use as a test",
    "What else could explain it",
]


def execute_with_outputs(source, executed, parameters):
    """Run the real cells in this process, and save what papermill saves: parameters, text, HTML and PNG."""
    notebook = read_study_notebook(source)
    formatter = DisplayFormatter()
    outputs = []

    def display(*objects):
        for displayed in objects:
            data, _ = formatter.format(displayed)
            if isinstance(data.get("image/png"), bytes):
                data["image/png"] = base64.b64encode(data["image/png"]).decode()
            outputs.append(nbformat.v4.new_output("display_data", data))

    assignments = "\n".join(f"{name} = {value!r}" for name, value in parameters.items())
    injected_cell = nbformat.v4.new_code_cell(assignments, metadata={"tags": ["injected-parameters"]})
    tags = [cell.metadata.get("tags") for cell in notebook.cells]
    notebook.cells.insert(tags.index(["parameters"]) + 1, injected_cell)

    namespace = {"__name__": "__main__", "display": display}
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        with redirect_stdout(io.StringIO()) as stdout:
            if (value := run_source(cell.source, namespace)) is not None:
                display(value)
        if stdout.getvalue():
            outputs.append(nbformat.v4.new_output("stream", text=stdout.getvalue()))
        cell.outputs = outputs.copy()
        outputs.clear()
    write_bytes(executed, nbformat.v4.writes(notebook).encode())


def write_report_study(directory, training_config):
    """Write two cohorts that share a clinical table. It mislabels hidden01, and secret99 has no slide."""
    training_cohort = write_tile_cohort(directory, "secret", LABELS)
    external_cohort = write_tile_cohort(directory, "hidden", LABELS[:6], role="external")
    replace_text(directory / "hidden_clinical.csv", "hidden01,MSS", "hidden01,MSI")
    external_rows = (directory / "hidden_clinical.csv").read_text().removeprefix("PATIENT,MSI")
    with (directory / "secret_clinical.csv").open("a") as table:
        table.write(external_rows + "\nsecret99,MSS")
    write_study(
        directory,
        training_cohort,
        external_cohort.replace("hidden_clinical", "secret_clinical"),
        MSI_TARGET + DISPLAY_NAMES,
        training_config,
        MINIMAL_EVALUATION,
    )
