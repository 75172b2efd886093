"""Tensors of one sample, each represented as an affine map of the network's signals."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from binsum.quant.importers.limits import check_signal_size, check_size

Array = NDArray[Any]


@dataclass(eq=False)
class Affine:
    """Element ``k``, in row-major order, is ``matrix[k] @ signals + offset.flat[k]``.

    The matrix has no columns for signals that were created after it. ``layer_names`` are
    the source model's layers whose weights have been multiplied into the matrix.
    """

    matrix: sparse.csr_array
    offset: Array
    layer_names: tuple[str, ...] = ()

    @staticmethod
    def from_value(value: Affine | ArrayLike) -> Affine:
        """Return ``value`` as an affine map. A constant reads no signal."""
        if isinstance(value, Affine):
            return value
        offset = np.asarray(value, float)
        return Affine(sparse.csr_array((offset.size, 1)), offset)

    @staticmethod
    def from_signals(columns: Array) -> Affine:
        """Return the tensor whose elements are the signals with the indices ``columns``."""
        parts = np.ones(columns.size), columns.ravel(), np.arange(columns.size + 1)
        matrix = sparse.csr_array(parts, shape=(columns.size, int(columns.max()) + 1))
        return Affine(matrix, np.zeros(columns.shape))

    @staticmethod
    def concatenate_flat(tensors: Sequence[Affine]) -> Affine:
        """Concatenate the elements of all ``tensors`` into one vector."""
        check_signal_size(sum(tensor.size for tensor in tensors))
        check_size(sum(tensor.matrix.nnz for tensor in tensors), "weights in one tensor")
        width = max(tensor.width for tensor in tensors)
        matrix = sparse.vstack([tensor.pad_columns(width) for tensor in tensors], format="csr")
        offsets = [tensor.offset.ravel() for tensor in tensors]
        return Affine(
            sparse.csr_array(matrix),
            np.concatenate(offsets),
            _merge_names(*(tensor.layer_names for tensor in tensors)),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.offset.shape

    @property
    def size(self) -> int:
        return self.offset.size

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    @property
    def indices(self) -> Array:
        """The flat index of each element, in the tensor's shape."""
        return np.arange(self.size).reshape(self.shape)

    @property
    def mixes_signals(self) -> bool:
        """Whether any element reads more than one signal."""
        return bool((np.diff(self.matrix.indptr) > 1).any())

    def pad_columns(self, width: int) -> sparse.csr_array:
        parts = self.matrix.data, self.matrix.indices, self.matrix.indptr
        return sparse.csr_array(parts, shape=(self.size, width))

    def gather_elements(self, indices: Array) -> Affine:
        check_signal_size(indices.size)
        flat = indices.ravel()
        check_size(int(np.diff(self.matrix.indptr)[flat].sum()), "weights in one tensor")
        return Affine(
            self.matrix[flat], self.offset.ravel()[flat].reshape(indices.shape), self.layer_names
        )

    def broadcast_to(self, shape: tuple[int, ...]) -> Affine:
        shape = np.broadcast_shapes(self.shape, shape)
        check_signal_size(math.prod(shape))
        return (
            self
            if shape == self.shape
            else self.gather_elements(np.broadcast_to(self.indices, shape))
        )

    def add_tensor(self, other: Affine | ArrayLike) -> Affine:
        right = Affine.from_value(other).broadcast_to(self.shape)
        left, width = self.broadcast_to(right.shape), max(self.width, right.width)
        matrix = left.pad_columns(width) + right.pad_columns(width)
        names = _merge_names(left.layer_names, right.layer_names)
        return Affine(matrix, np.asarray(left.offset + right.offset), names)

    def subtract_tensor(self, other: Affine | ArrayLike) -> Affine:
        return self.add_tensor(Affine.from_value(other).scale_by(-1))

    def scale_by(self, factors: ArrayLike) -> Affine:
        tensor = self.broadcast_to(np.shape(factors))
        gains = np.broadcast_to(np.asarray(factors, float), tensor.shape)
        matrix = sparse.csr_array(sparse.diags_array(gains.ravel()) @ tensor.matrix)
        return Affine(matrix, np.asarray(tensor.offset * gains), self.layer_names)

    def multiply_matrix(self, weights: Array, layer_name: str | None) -> Affine:
        """Multiply the last axis by the matrix ``weights`` of the layer ``layer_name``."""
        if self.shape[-1] != len(weights):
            raise ValueError(
                f"a tensor of shape {self.shape} does not match weights of {weights.shape}"
            )
        copies = self.size // len(weights)
        check_size(copies * weights.size, "weights in one layer")
        check_signal_size(copies * weights.shape[1])
        if self.mixes_signals:
            signal_count = min(self.matrix.nnz, copies * len(np.unique(self.matrix.indices)))
            check_size(signal_count * weights.shape[1], "weights in one layer")
        block = sparse.csr_array(weights.T.astype(float))
        block_diagonal = (
            sparse.kron(sparse.eye_array(copies), block, format="csr") if copies > 1 else block
        )
        return Affine(
            sparse.csr_array(block_diagonal @ self.matrix),
            self.offset @ weights.astype(float),
            _merge_names(self.layer_names, [layer_name]),
        )


def _merge_names(*groups: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group if name))
