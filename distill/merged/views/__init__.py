"""The printout, the diagram and the pictures."""
