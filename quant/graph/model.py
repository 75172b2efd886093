"""A float network together with the meaning of its inputs and outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.layers import LayeredNetwork

# The minimum and maximum of an integer type.
type IntegerRange = tuple[int, int]


@dataclass(frozen=True)
class Model:
    """The result of every importer.

    The network takes flat rows. A classifier's network gives one logit per
    class, so at least two. ``classifier`` is ``None`` if the source model does not determine the
    task, which is then inferred from the labels. ``labels`` are the class labels, if the source
    model has them. ``notes`` tell the user what the import omitted, such as a final softmax.

    ``input_ranges`` is empty, or has for each input the range of its integer type (``None`` for a
    real input). With ``select_last_index``, a tie between classes goes to the highest index.
    ``check_import(rows)`` raises ``BinsumError`` if the network differs from the source model.
    """

    network: LayeredNetwork
    input_shape: tuple[int, ...]
    classifier: bool | None = None
    labels: tuple[str, ...] | None = None
    input_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    input_ranges: tuple[IntegerRange | None, ...] = ()
    select_last_index: bool = False
    check_import: Callable[[Floats], None] | None = field(default=None, compare=False, repr=False)
