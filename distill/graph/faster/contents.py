"""A hash of tensors' contents that is cheap to ask for at every step.

Version counters miss a write through `.data`. So a hashed storage is marked copy-on-write, with no
other owner. Any write then clears the mark and copies nothing. A storage that cannot be marked,
such as a mapped file, is hashed each time.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# Storage -> its hash, which holds while it is marked.
_known = WeakIdKeyDictionary()


def _of_storage(tensor: Tensor) -> bytes:
    storage = tensor.untyped_storage()
    found: bytes | None = _known.get(storage) if torch._C._is_cow_tensor(tensor) else None  # type: ignore[attr-defined]
    if found is None:
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        # Through DLPack, since `numpy()` would forbid the storage ever to be resized.
        found = _known[storage] = xxhash.xxh3_128_digest(np.from_dlpack(whole.cpu()).data)
        # NumPy holds a pointer to one that is not resizable, and could write unseen.
        if storage.resizable() and not storage.is_shared():
            with suppress(RuntimeError):
                torch._lazy_clone(whole)
    return found


def contents_of(tensors: Iterable[Tensor]) -> bytes:
    parts = [(_of_storage(x), x.dtype, x.shape, x.stride(), x.storage_offset()) for x in tensors]
    return xxhash.xxh3_128_digest(repr(parts).encode())
