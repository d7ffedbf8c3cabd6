"""Select the weight matrices to scan, and reduce each update's deltas to sketches of bounded size."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from fl_core.aggregation.optimizers import is_parameter
from fl_core.forensics.backdoors.subspace import DeltaBatch, Float32Array
from fl_core.model.tensors import ReadOnlyWeights

type Shapes = Mapping[str, tuple[int, ...]]

_MAX_LAYER_COUNT = 8
_MAX_SKETCH_SHAPE = (64, 512)
_MIN_SKETCH_SHAPE = (8, 64)
_MAX_ELEMENTS_PER_ROUND = 1 << 22  # 16 MiB of float32
_MIN_INPUT_COUNT = 3


class LayerSketcher(NamedTuple):
    """Sketch the deltas of the tensor `name` to at most `max_shape` (outputs, inputs).

    `is_transposed` is true if the tensor's last axis holds the outputs, as in Keras, and not its first, as in torch.
    """

    name: str
    is_transposed: bool
    max_shape: tuple[int, int]

    def sketch_delta(self, base: ReadOnlyWeights, weights: ReadOnlyWeights) -> Float32Array | None:
        """Return the sketch of `weights - base`, of unit norm, or None if it is zero, not finite or undefined."""
        if self.name not in weights or weights[self.name].shape != base[self.name].shape:  # see `variable_shapes`
            return None
        with np.errstate(all="ignore"):
            delta = np.subtract(weights[self.name], base[self.name], dtype=np.float64)
            delta = np.atleast_2d(delta.T if self.is_transposed else delta)
            delta = _fold_rows(delta.reshape(len(delta), -1), self.max_shape[0])
            delta = _fold_rows(delta.T, self.max_shape[1]).T
            delta = delta / np.abs(delta).max()  # the norm of a scaled-up delta could overflow
            sketch = np.asarray(delta / np.linalg.norm(delta), np.float32)
        return sketch if np.isfinite(sketch).all() else None


class ModelSketcher:
    """Sketch the layers that read the input, or positions in it, among those that differ in `first` and `last`.

    The sketches of `update_count` updates together have a bounded size.
    """

    def __init__(self, first: ReadOnlyWeights, last: ReadOnlyWeights, update_count: int) -> None:
        shapes: Shapes = {
            name: tensor.shape for name, tensor in first.items() if is_parameter(name, tensor) and tensor.size
        }
        is_transposed = _has_outputs_last(shapes)
        shapes = {
            name: shape[::-1] if is_transposed else shape
            for name, shape in shapes.items()
            if name not in last or not np.array_equal(first[name], last[name])
        }
        shapes = _select_layers(shapes)
        max_shape = _choose_sketch_shape(shapes, update_count)
        self.layers = [LayerSketcher(name, is_transposed, max_shape) for name in sorted(shapes)]
        self.is_convolutional = any(len(shape) > 2 for shape in shapes.values())

    def sketch_round(
        self, number: int, base: ReadOnlyWeights, updates: Iterable[tuple[int, ReadOnlyWeights]]
    ) -> dict[str, DeltaBatch]:
        """Return the sketches of round `number` by tensor name. `updates` yields (client, weights) one at a time."""
        layers = [layer for layer in self.layers if layer.name in base]
        sketches: dict[str, dict[int, Float32Array]] = {layer.name: {} for layer in layers}
        for client, weights in updates:
            for layer in layers:
                if (sketch := layer.sketch_delta(base, weights)) is not None:
                    sketches[layer.name][client] = sketch
        return {
            name: DeltaBatch(np.full(len(deltas), number), np.array(list(deltas)), np.stack(list(deltas.values())))
            for name, deltas in sketches.items()
            if deltas
        }


def _has_outputs_last(shapes: Shapes) -> bool:
    """Return whether the matrices' last axes match the lengths of the bias vectors more often than their first."""
    bias_lengths = {shape[0] for shape in shapes.values() if len(shape) == 1}
    matrices = [shape for shape in shapes.values() if len(shape) > 1]
    return sum((shape[-1] in bias_lengths) - (shape[0] in bias_lengths) for shape in matrices) > 0


def _select_layers(shapes: Shapes) -> Shapes:
    """Return the convolutions, and the dense layers whose input is not the output of another layer.

    Units of a hidden dense layer have no position in the input, and honest updates often activate only a few of them.
    """
    matrices = {name: shape for name, shape in shapes.items() if len(shape) > 1}
    if not matrices:
        matrices = {name: (1, *shape) for name, shape in shapes.items() if shape}
    input_counts = Counter(shape[1] for shape in matrices.values())
    output_counts = Counter(shape[0] for shape in matrices.values())

    def reads_input(shape: tuple[int, ...]) -> bool:
        # If a hidden layer is as wide as the input, the shapes identify only the output layer.
        is_output_layer = output_counts[shape[1]] > 0 and not input_counts[shape[0]]
        return len(shape) > 2 or (input_counts[shape[1]] > output_counts[shape[1]] and not is_output_layer)

    matrices = {name: shape for name, shape in matrices.items() if math.prod(shape[1:]) >= _MIN_INPUT_COUNT}
    names = [name for name, shape in matrices.items() if reads_input(shape)] or list(matrices)
    # Dense layers come first, then the convolutions with the fewest input channels, which are nearest to the input.
    names.sort(key=lambda name: (len(matrices[name]) > 2, matrices[name][1], name))
    return {name: matrices[name] for name in names[:_MAX_LAYER_COUNT]}


def _choose_sketch_shape(shapes: Shapes, update_count: int) -> tuple[int, int]:
    """Halve the sketches' rows, and then their columns, until a round's sketches fit in `_MAX_ELEMENTS_PER_ROUND`."""
    row_count, column_count = _MAX_SKETCH_SHAPE
    while (row_count, column_count) != _MIN_SKETCH_SHAPE:
        size = sum(min(shape[0], row_count) * min(math.prod(shape[1:]), column_count) for shape in shapes.values())
        if size * update_count <= _MAX_ELEMENTS_PER_ROUND:
            break
        if row_count > _MIN_SKETCH_SHAPE[0]:
            row_count //= 2
        else:
            column_count //= 2
    return row_count, column_count


def _fold_rows(matrix: np.ndarray, max_row_count: int) -> np.ndarray:
    """Sum equal blocks of rows with fixed random signs, so that at most `max_row_count` rows remain.

    The block count is a power of 2, as channel counts usually are, so a flattened feature map keeps its positions.
    """
    if len(matrix) <= max_row_count:
        return matrix
    block_count = 1 << math.ceil(math.log2(len(matrix) / max_row_count))
    padded = np.pad(matrix, [(0, -len(matrix) % block_count), (0, 0)])
    signs = np.random.default_rng(0).choice([-1.0, 1.0], block_count)
    return np.tensordot(signs, padded.reshape(block_count, -1, matrix.shape[1]), axes=1)
