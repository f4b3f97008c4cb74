"""Keep a teacher's values, so that it runs once for each distinct input."""

from distill.store.forms import Form
from distill.store.shelf import Shelf
from distill.store.store import Store, Use

__all__ = ["Form", "Shelf", "Store", "Use"]
