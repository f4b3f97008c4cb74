"""Map the tensors of a running model to the values of its program, and undo its writes."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from distill.graph import private
from distill.graph.program import Body, Value
from distill.graph.recording.state import ReachableState


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor is dense, unsharded and of PyTorch's own class."""
    return (
        (type(tensor) in (Tensor, nn.Parameter) or private.is_fake(tensor))
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not private.is_transformed(tensor)
    )


def shape_of(tensor: Tensor) -> torch.Size:
    return torch.Size([tensor.size(0)]) if tensor.is_nested else tensor.shape


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad


def guard_kinds(tensors: Iterable[Tensor]) -> Callable[[], bool]:
    """A test that none of these tensors has changed its kind. Its contents may change."""
    ordinary = list(filter(is_ordinary, tensors))
    saved = list(map(_metadata, ordinary))
    return lambda: list(map(_metadata, ordinary)) == saved


@dataclass
class _Binding:
    """A tensor's value in the program, with its version and its storage's writes back then."""

    tensor: weakref.ref[Tensor]
    value: Value
    version: int
    writes: int


@dataclass
class _Backup:
    """A copy of a stored tensor from before the run."""

    tensor: Tensor
    memory: Tensor
    contents: Tensor
    requires_grad: bool

    def differs(self) -> bool:
        tensor = self.tensor
        if _metadata(tensor)[:3] != _metadata(self.contents)[:3]:
            return True
        if tensor.is_meta or torch.equal(tensor, self.contents):
            return False
        return not bool(torch.isclose(tensor, self.contents, 0, 0, equal_nan=True).all())

    def restore(self) -> None:
        if self.differs() or self.tensor.data_ptr() != self.memory.data_ptr():
            self.tensor.data = self.memory.copy_(self.contents)
        if self.tensor.is_leaf:
            self.tensor.requires_grad_(self.requires_grad)


class TensorTracker:
    """Maps a run's tensors to their values. It holds them weakly, so it costs no memory."""

    def __init__(
        self, model: nn.Module, state: ReachableState, note_obstacle: Callable[[str], None]
    ) -> None:
        self.body = Body()
        self.stored: list[Value] = []
        self._state = state
        self._note_obstacle = note_obstacle
        self._bindings: dict[int, _Binding] = {}
        # A weak reference also keeps a freed storage's number from being used again.
        self._storages: dict[int, StorageWeakRef] = {}
        self._stored_in: dict[int, list[Tensor]] = {}
        self._writes: Counter[int] = Counter()
        self._backups: dict[int, _Backup] = {}
        # Buffers can change unannounced: in `batch_norm`, or in a scripted module.
        for buffer in model.buffers():
            self._back_up(buffer)

    def bind(self, tensor: Tensor) -> Value:
        """A new value for `tensor`, made in the current body."""
        value = Value(shape_of(tensor), tensor.dtype, self.body)
        if is_ordinary(tensor):
            reference = StorageWeakRef(tensor.untyped_storage())
            value.storage = self._storages.setdefault(reference.cdata, reference).cdata
        else:
            self._note_obstacle(
                f"uses a sharded, sparse or otherwise special {type(tensor).__name__}"
            )
        self._remember(tensor, value)
        return value

    def bind_result(self, tensor: Tensor) -> Value:
        """Like `bind`, for an op that may have returned its own argument."""
        earlier = self._binding(tensor)
        value = self.bind(tensor)
        if earlier is not None and earlier.value.body is not self.body:
            self._remember(tensor, earlier.value)  # code outside this body must still reach it
        return value

    def _remember(self, tensor: Tensor, value: Value) -> None:
        writes = self._writes[value.storage]
        self._bindings[id(tensor)] = _Binding(
            weakref.ref(tensor), value, private.version(tensor), writes
        )

    def _binding(self, tensor: Tensor) -> _Binding | None:
        binding = self._bindings.get(id(tensor))
        return binding if binding is not None and binding.tensor() is tensor else None

    def knows(self, tensor: Tensor) -> bool:
        """Whether this run made `tensor` or was given it."""
        binding = self._binding(tensor)
        return binding is not None and binding.value.stored is None

    def value(self, tensor: Tensor) -> Value:
        """The value that `tensor` has now."""
        binding = self._binding(tensor)
        if binding is None:
            return self._adopt(tensor)
        value = binding.value
        if private.version(tensor) != binding.version:
            if self._writes[value.storage] == binding.writes:
                self._note_obstacle("changes a tensor outside PyTorch's own ops")
            self._remember(tensor, value)
        if value.body is not None and not self.body.within(value.body):
            self._note_obstacle("passes a tensor out of a control-flow body or autograd function")
        return value

    def _adopt(self, tensor: Tensor) -> Value:
        """A value for a tensor that no op made: a stored one, or else an obstacle."""
        value = self.bind(tensor)
        value.body = None
        if id(tensor) not in self._state.tensors:
            self._note_obstacle(
                "makes a tensor outside PyTorch's own ops (NumPy, TorchScript or C++)"
            )
            return value
        value.stored, value.name = tensor, self._name(id(tensor))
        self.stored.append(value)
        self._stored_in.setdefault(value.storage, []).append(tensor)
        if not isinstance(tensor, nn.Parameter):
            self._back_up(tensor)
        return value

    def before_write(self, storages: Collection[int]) -> str | None:
        """Note a write to come. Returns the name of a stored tensor that it reaches."""
        self._writes.update(storages)
        return self.back_up_storages(storages)

    def back_up_storages(self, storages: Iterable[int]) -> str | None:
        """Back up the stored tensors in these storages. Returns the name of one, if any."""
        reached = None
        for storage in storages:
            for tensor in self._stored_in.get(storage, ()):
                self._back_up(tensor)
                reached = self._name(id(tensor))
        return reached

    def _back_up(self, tensor: Tensor) -> None:
        if id(tensor) not in self._backups and is_ordinary(tensor):
            with private.real_tensors():
                memory = tensor.data
                backup = _Backup(tensor, memory, memory.clone(), tensor.requires_grad)
            self._backups[id(tensor)] = backup

    def changed(self) -> list[str]:
        """The names of the stored tensors whose contents changed."""
        return [self._name(key) for key, backup in self._backups.items() if backup.differs()]

    def _name(self, key: int) -> str:
        return self._state.tensors[key][1].path if key in self._state.tensors else "a buffer"

    def restore(self) -> None:
        for backup in self._backups.values():
            backup.restore()
        self._backups.clear()
