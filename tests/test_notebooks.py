"""The notebooks run in a real kernel, each cell twice."""

import copy
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
NOTEBOOKS = sorted((Path(__file__).parent.parent / "experiments/notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_cell_runs_twice_without_a_warning_or_a_file(path, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(path, 4)
    notebook.cells = [copy.deepcopy(cell) for cell in notebook.cells for _ in range(2)]
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [x.text for x in outputs if x.get("name") == "stderr" and "Warning" in x.text]
    assert not list(tmp_path.iterdir())
    last = outputs[-1].data["text/plain"]
    if path.stem == "1_merge":
        assert {"text/html", "image/png"} <= {kind for x in outputs for kind in x.get("data", ())}
    else:
        assert float(last.rpartition(" ")[2].rstrip("}")) > 0.85
