"""Keep a teacher's values, so that it runs once for each distinct input."""

from distill.store.compression import Form
from distill.store.sqlite import SqliteStore
from distill.store.store import Store, Use

__all__ = ["Form", "SqliteStore", "Store", "Use"]
