"""Ops that are opened up, so that what is inside them has names and true gradients."""
