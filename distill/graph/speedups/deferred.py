"""A tensor that is only computed if something reads it."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from distill import trees
from distill.errors import Unsupported
from distill.graph import operators, private

_DESCRIBING = (operators.METADATA | {"shape", "size", "numel", "requires_grad"}) - {"type"}


def _refuse(*_: Any) -> Any:
    raise Unsupported(
        "A custom autograd function or an extension was given logits or a cell's memory, which the "
        "example did not show. Merge with an example that takes this path, or with optimize=False."
    )


class Deferred(Tensor):
    """A lazy tensor. It tells its shape and type, and any other use computes it first."""

    _make: Callable[[], Tensor] | None
    _real: Tensor | None = None

    @classmethod
    def like(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        source: Tensor,
        requires_grad: bool,
        make: Callable[[], Tensor],
    ) -> Self:
        """A tensor on the device of `source`, which `make` computes when it is first read."""
        tensor: Self = private.wrapper_tensor(
            cls, shape, dtype=dtype, device=source.device, requires_grad=requires_grad
        )
        tensor._make = make
        if requires_grad:  # only code that goes round `__torch_function__` could send it one
            with private.as_plain_tensors():
                private.set_gradient_hook(tensor, _refuse)
        return tensor

    @property
    def is_pending(self) -> bool:
        return self._real is None

    def materialize(self) -> Tensor:
        if self._make is not None:
            with torch.set_grad_enabled(self.requires_grad):
                self._real, self._make = self._make(), None
        assert self._real is not None
        return self._real

    def follow(self, name: str, func: Any, args: Sequence[Any], kwargs: Any) -> "Deferred | None":
        """The result of an op on this tensor, if that can wait too."""
        return None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs, first = operators.raw_name(func), kwargs or {}, args[0] if args else None
        if isinstance(first, Deferred) and first._real is None:
            if name in _DESCRIBING:
                with private.as_plain_tensors():
                    return func(*args, **kwargs)
            if (later := first.follow(name, func, args, kwargs)) is not None:
                return later
        args, kwargs = materialize((tuple(args), kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Serve TorchScript and extensions, which ask no `__torch_function__`."""
        arguments = tuple(args), kwargs or {}
        if any(x.requires_grad for x in trees.tensors_in(arguments, 0) if isinstance(x, Deferred)):
            _refuse()
        args, kwargs = materialize(arguments)
        return func(*args, **kwargs)


def materialize(value: Any) -> Any:
    """`value` with plain tensors in place of deferred ones."""
    if not any(isinstance(tensor, Deferred) for tensor in trees.tensors_in(value)):
        return value
    return trees.map_tensors(lambda x: x.materialize() if isinstance(x, Deferred) else x, value)
