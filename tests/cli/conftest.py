import os
import sys
from unittest import mock

import pytest


@pytest.fixture
def distill(tmp_path, monkeypatch):
    """The `distill` command, run in this process."""
    pytest.importorskip("hydra")
    from hydra.core.global_hydra import GlobalHydra

    from distill.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        GlobalHydra.instance().clear()
        monkeypatch.setenv("HYDRA_FULL_ERROR", "")
        monkeypatch.setattr(sys, "argv", ["distill", *arguments])
        with mock.patch.dict(os.environ):
            main()

    return run


@pytest.fixture
def configs(distill, monkeypatch):
    """Runs the command up to the start of its work, and returns the config of each job."""
    from distill.cli import main

    def run(*arguments):
        jobs = []
        with monkeypatch.context() as patched:
            patched.setattr(main, "_command", lambda config, _: jobs.append(config) or 0.0)
            distill(*arguments)
        return jobs

    return run


@pytest.fixture
def reviews(tmp_path):
    rows = (
        f"{'very ' * (index % 4)}{('good', 'bad')[index % 2]} film;{index % 2}\n"
        for index in range(40)
    )
    (tmp_path / "reviews.csv").write_text("Text;Label\n" + "".join(rows))
    return (
        "data=table",
        "data.train=reviews.csv",
        "teacher=huggingface",
        "teacher.name=teacher",
        "output_dir=run",
    )
