"""A checkpoint's tensors, some of them replaced by values that are computed as they are read."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from edgellm.checkpoints.adapters.updates import ALL, Lazy, Mismatch
from edgellm.checkpoints.shards import Index, Tensors

Reader = Callable[[Index], Tensor]


class Overlay:
    def __init__(self, base: Tensors) -> None:
        self._base = base
        self.shapes = dict(base.shapes)
        self._readers: dict[str, Reader] = {}

    def read(self, key: str, index: Index) -> Tensor:
        return self.reader(key)(index)

    def reader(self, key: str) -> Reader:
        """Of the tensor as it stands now. Later changes do not reach it."""
        return self._readers.get(key) or partial(self._base.read, key)

    def put(self, key: str, shape: tuple[int, ...], reader: Reader) -> None:
        self.shapes[key] = shape
        self._readers[key] = reader

    def matrix(self, key: str) -> Lazy:
        """A vector is given as one column."""
        read, shape = self.reader(key), self.shapes[key]
        if len(shape) == 1:
            return Lazy((*shape, 1), lambda rows, _: read(rows)[:, None])
        if len(shape) != 2:
            raise Mismatch(f"needs {key} to be a matrix, and it is {list(shape)}")
        # An FP8 checkpoint takes only an index of rows.
        return Lazy(shape, lambda rows, cols: read(rows if cols == ALL else (rows, cols)))

    def put_matrix(self, key: str, matrix: Lazy) -> None:
        is_vector = len(self.shapes[key]) == 1

        def read(index: Index) -> Tensor:
            rows, columns = (*index, ALL)[:2] if isinstance(index, tuple) else (index, ALL)
            assert isinstance(rows, slice)
            assert isinstance(columns, slice)
            part = matrix.block(rows, columns)
            return part[:, 0] if is_vector else part.contiguous()

        self.put(key, matrix.shape[:1] if is_vector else matrix.shape, read)
