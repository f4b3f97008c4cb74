"""Pictures of the feature maps that the losses compare."""

import torch
from torch.nn import functional

from distill.callbacks.base import Callback, TrainState
from distill.merged.views import pictures

_SIDE = 64


class FeatureMaps(Callback):
    """At each validation, logs each pair of maps: the student's in a row, above the teacher's."""

    def on_validation_start(self, state: TrainState) -> None:
        variables = state.merged.variables
        pairs = pictures.paired_maps(state.merged.terms.active(), variables)
        if not pairs:
            return
        values = state.fetch([name for pair in pairs.values() for name in pair], state.example)
        for title, pair in pairs.items():
            energies = [pictures.energy(values[name], variables[name]) for name in pair]
            rows = [
                torch.cat(list(functional.interpolate(energy[:, None], _SIDE)[:, 0]), 1)
                for energy in energies
                if energy is not None
            ]
            if len(rows) == 2:
                image = torch.cat(rows)[None]
                state.logger.add_image(f"{state.name}/maps/{title}", image, state.step)
