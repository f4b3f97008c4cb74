"""Keep a teacher's values, so that it runs once for each distinct input."""

from distill.store.compression import Compression
from distill.store.sqlite import SqliteStore
from distill.store.store import Store, ValueUse

__all__ = ["Compression", "SqliteStore", "Store", "ValueUse"]
