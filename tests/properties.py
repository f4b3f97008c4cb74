"""The settings of the tests that draw whole models: seeded, and quick unless `CASES` says more."""

import os

from hypothesis import HealthCheck, settings

many_cases = settings(
    max_examples=int(os.environ.get("CASES", 60)),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
