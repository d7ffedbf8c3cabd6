"""Copy-on-write copies of a round's model, whose cost does not depend on its size."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any, BinaryIO

from numpy.typing import NDArray

from fl_core.model.codecs import UpdateDecoder
from fl_core.model.tensors import Weights


class ModelSnapshot:
    """Hold the base model of `decoder`, with its `digest`, in an anonymous file. `names` is its tensor order."""

    def __init__(self, decoder: UpdateDecoder, digest: bytes, names: Sequence[str]) -> None:
        self.weights = decoder.weights
        self.digest = digest
        self._layout = decoder.layout
        self._names = names
        self._file = _open_anonymous_file()
        weakref.finalize(self, self._file.close)
        self._file.write(decoder.data)
        self._file.flush()

    def copy_weights(self) -> Weights:
        """Return writable weights. Writing to them affects no other copy."""
        pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False)
        weights = self._layout.read(memoryview(pages))
        return ModelCopy({name: weights[name] for name in self._names}, self)


class ModelCopy(dict[str, NDArray[Any]]):
    """Weights whose `snapshot` keeps their original values, so they are a valid base after training in place."""

    def __init__(self, weights: Weights, snapshot: ModelSnapshot) -> None:
        super().__init__(weights)
        self.snapshot = snapshot

    def __reduce__(self) -> tuple[type, tuple[Weights]]:
        """Pickle and copy as a plain dict, because the snapshot holds an open file."""
        return dict, (dict(self),)


def _open_anonymous_file() -> BinaryIO:
    return os.fdopen(os.memfd_create("model"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
