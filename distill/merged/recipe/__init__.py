"""`match()` and `add_default_losses()`."""
