import sys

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
        main()

    return run
