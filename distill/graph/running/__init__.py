"""Run a model as copied ops under guards, or live with taps; and say where it failed."""
