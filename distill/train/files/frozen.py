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
        parameters = list(model.parameters())
        frozen = {id(x): x.numel() for x in parameters if not x.requires_grad}
        if 2 * sum(frozen.values()) <= sum(x.numel() for x in parameters):
            frozen = {}
        state = model.state_dict(prefix="student.", keep_vars=True)
        weights = {key: tensor for key, tensor in state.items() if id(tensor) in frozen}
        self._keys = list(weights)
        self.checksum = frozen_checksum(weights) if weights else None

    def left_out(self, state: Mapping[str, Tensor]) -> list[str]:
        """The keys of `state` to leave out: none from the time that one of them has trained."""
        if any(state[key].requires_grad for key in self._keys):
            self._keys, self.checksum = [], None
        return self._keys
