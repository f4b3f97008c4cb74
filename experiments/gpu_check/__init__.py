"""Everything that needs a GPU, in one command of bounded time: `make gpu-check`."""
