"""A float model together with a dataset that has been validated against it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from binsum.quant.graph.layers import LayeredNetwork
from binsum.quant.graph.model import IntegerRange


@dataclass(frozen=True)
class Rows:
    """A dataset: finite ``inputs`` with one flat row per sample, and optional ``targets``.

    ``targets`` holds a class index per row for a classifier, and a row of real values per row for a
    regression.
    """

    inputs: NDArray[Any]
    targets: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, indices: NDArray[Any] | slice) -> Self:
        """Return the subset of rows that ``indices`` selects."""
        return type(self)(
            self.inputs[indices], None if self.targets is None else self.targets[indices]
        )


def concatenate_rows(*parts: Rows) -> Rows:
    """The result has targets only if all ``parts`` have them."""
    targets = [part.targets for part in parts if part.targets is not None]
    inputs = np.concatenate([part.inputs for part in parts])
    return Rows(inputs, np.concatenate(targets) if len(targets) == len(parts) else None)


@dataclass(frozen=True)
class Problem:
    """A float network, its dataset, and the names of its inputs and outputs.

    A classifier's network outputs one logit per class, and ``output_names`` are the class labels.
    ``input_ranges`` and ``select_last_index`` are those of the ``Model``.
    """

    network: LayeredNetwork
    rows: Rows
    classifier: bool
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    input_shape: tuple[int, ...]
    notes: tuple[str, ...] = ()
    input_ranges: tuple[IntegerRange | None, ...] = ()
    select_last_index: bool = False

    @property
    def positive_class(self) -> int:
        """The index of a binary classifier's positive class.

        This is 1, unless class 0 has less than a third of the rows and its label does not
        conventionally mean negative.
        """
        first_label = self.output_names[0]
        if not self.classifier or self.rows.targets is None or first_label in ("0", "-1", "False"):
            return 1
        return int(np.mean(self.rows.targets == 0) >= 1 / 3)
