"""Where and how a run computes: hardware, ranks, and the choices tuned to them."""
