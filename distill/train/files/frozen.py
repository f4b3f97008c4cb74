"""Leave a model's frozen weights out of its checkpoints, where they are most of it, as in LoRA."""

from collections.abc import Mapping

from torch import Tensor, nn

from distill.data.fingerprints import digest
from distill.sharding import whole


def frozen_checksum(weights: Mapping[str, Tensor]) -> str:
    """The same however they are sharded. Every rank must ask for it."""
    return digest({key: digest(whole(weights[key])) for key in sorted(weights)})


class FrozenWeights:
    """The parameters of a model that do not train. A few are kept, since they may be random."""

    def __init__(self, model: nn.Module) -> None:
        """Make it before any checkpoint is loaded: it stands for what a new process will have."""
        parameters = list(model.parameters())
        frozen = {id(x): x.numel() for x in parameters if not x.requires_grad}
        if 2 * sum(frozen.values()) <= sum(x.numel() for x in parameters):
            frozen = {}
        state = model.state_dict(prefix="student.", keep_vars=True)
        self._keys = [key for key, tensor in state.items() if id(tensor) in frozen]
        self._checksum = frozen_checksum({key: state[key] for key in self._keys})

    def left_out_of(self, state: dict[str, Tensor]) -> tuple[dict[str, Tensor], str | None]:
        """`state` without them, and their checksum; or all of it, if any of them has changed."""
        frozen = {key: state[key] for key in self._keys}
        if not frozen or frozen_checksum(frozen) != self._checksum:
            return state, None
        return {key: x for key, x in state.items() if key not in frozen}, self._checksum
