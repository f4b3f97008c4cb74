"""A pytest plugin that writes each outcome down at once, so that a kill loses none."""

import json
import os

import pytest

FILE_VARIABLE = "GPU_CHECK_OUTCOMES"


class OutcomeWriter:
    """Appends `[test, outcome, reason]` to a file, one JSON line each."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _write(self, test: str, outcome: str, reason: str = "") -> None:
        with open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps([test, outcome, reason]) + "\n")

    def _write_report(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if isinstance(report.longrepr, tuple):  # a skip's file, line and reason
            reason = report.longrepr[2].removeprefix("Skipped: ")
        else:
            lines = report.longreprtext.splitlines()
            reason = " ".join(x[1:] for x in lines if x.startswith("E ")) or report.longreprtext
        self._write(report.nodeid, report.outcome, reason)
        if report.failed:  # pytest itself shows these only if it gets to its end
            print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write_report(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write_report(report)


def pytest_configure(config: pytest.Config) -> None:
    # Workers report to the first process. A pytest that a test starts must not write here.
    if path := os.environ.pop(FILE_VARIABLE, None):
        config.pluginmanager.register(OutcomeWriter(path))
