"""The config groups of the `distill` command, installed as `distill.conf`."""
