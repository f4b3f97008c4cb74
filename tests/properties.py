"""The settings of the tests that draw whole models: quick and seeded, unless `CASES` is set."""

import os

from hypothesis import HealthCheck, settings

many_cases = settings(
    max_examples=int(os.environ.get("CASES", 60)),
    deadline=None,
    derandomize="CASES" not in os.environ,
    database=None,
    suppress_health_check=list(HealthCheck),
)
