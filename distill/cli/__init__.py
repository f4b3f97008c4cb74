"""The command line: the only importer of Hydra and OmegaConf."""
