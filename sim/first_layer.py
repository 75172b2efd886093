"""Stimulus that is derived from the logic between the input port and the first layer.

That logic shifts, clips or looks up each input separately, so one row probes all inputs at once.
A convolution is analyzed at the center of its image.
"""

from collections import defaultdict
from itertools import chain, groupby

import numpy as np

from binsum.quant.design import Design, Integers, Sum
from binsum.quant.design.analysis import InputDependencies, list_source_channels
from binsum.sim.coverage import Signals, evaluate_signals

# A field of up to eight bits is probed at every value, and a wider one at this many.
PROBE_COUNT = 256

# A tensor, a channel and a position.
type _Location = tuple[int, int, int]


class FirstLayer:
    """The *input features* of ``design``: values of one input that a layer or output reads."""

    def __init__(self, design: Design) -> None:
        self._design = design
        self._lows, self._highs = np.array(design.bounds[0]).T
        self._dependencies = InputDependencies(design, max_count=1)
        score_locations = [(len(design.nodes), k, 0) for k in range(len(design.output.names))]
        candidates = chain(
            score_locations, *map(self._list_combined_operands, range(len(design.nodes)))
        )
        features = sorted({each for each in candidates if self._count_inputs(each) == 1})
        self._feature_indices = {location: index for index, location in enumerate(features)}
        self._feature_inputs = [min(self._dependencies.find_inputs(*each)) for each in features]
        self._signals = []
        for tensor, locations in groupby(features, key=lambda location: location[0]):
            _, channels, positions = np.array(list(locations)).T
            self._signals.append(Signals(tensor, positions, channels))

    def generate_extreme_rows(self) -> Integers:
        """Return two rows per first-layer neuron, which minimize and maximize its sum.

        A neuron is in the first layer if each addend depends on at most one input. The best value
        of each input can then be found independently.
        """
        design = self._design
        probes = np.rint(np.linspace(self._lows, self._highs, PROBE_COUNT)).astype(np.int64)
        feature_values = evaluate_signals(design, self._signals, probes)
        rows: list[Integers] = []
        for tensor, node in enumerate(design.nodes, start=1):
            if not isinstance(node, Sum):
                continue
            center = self._get_center(tensor)
            for neuron in node.neurons:
                addends = {
                    (node.sources[0], k, center): w for k, w in neuron.compute_weights().items()
                }
                if any(self._count_inputs(location) > 1 for location in addends):
                    continue
                contributions: dict[int, Integers] = defaultdict(lambda: np.zeros(1, np.int64))
                for location in addends.keys() & self._feature_indices.keys():
                    feature = self._feature_indices[location]
                    column, term = self._feature_inputs[feature], feature_values[:, feature]
                    contributions[column] = contributions[column] + addends[location] * term
                pair = np.zeros((2, len(design.inputs)), np.int64)
                for column, total in contributions.items():
                    pair[:, column] = probes[[total.argmin(), total.argmax()], column]
                rows.extend(pair)
        return np.array(rows, np.int64).reshape(-1, len(design.inputs))

    def generate_step_rows(self, row_count: int, generator: np.random.Generator) -> Integers:
        """Return rows in which each input is on one side of a step of one of its features.

        Each step is found by a randomized bisection, which follows the change of the feature. So
        the values lie at thresholds and between clip limits, however wide the field is.
        """
        shape = (row_count, len(self._lows))
        if not self._feature_inputs:
            return np.zeros(shape, np.int64)
        features_by_input = defaultdict(list)
        for feature, column in enumerate(self._feature_inputs):
            features_by_input[column].append(feature)
        features = np.zeros(shape, np.int64)
        for column, choices in features_by_input.items():
            features[:, column] = generator.choice(choices, row_count)

        def evaluate_features(codes: Integers) -> Integers:
            values = evaluate_signals(self._design, self._signals, codes)
            return np.take_along_axis(values, features, axis=1)

        lower, upper = np.broadcast_to(self._lows, shape), np.broadcast_to(self._highs, shape)
        at_lower, at_upper = evaluate_features(lower), evaluate_features(upper)
        while (upper - lower).max() > 1:
            middle = (lower + upper) // 2
            at_middle = evaluate_features(middle)
            # The constant makes the choice uniform where the feature changes in neither half.
            below, above = abs(at_middle - at_lower) + 1e-9, abs(at_upper - at_middle) + 1e-9
            go_down = (generator.random(shape) * (below + above) < below) & (middle > lower)
            lower, at_lower = np.where(go_down, (lower, at_lower), (middle, at_middle))
            upper, at_upper = np.where(go_down, (middle, at_middle), (upper, at_upper))
        rows: Integers = np.where(generator.random(shape) < 0.5, lower, upper)

        # An input without a feature is unused, or is a pixel far from the center. It gets the
        # values of an input of the same format.
        bounds = self._design.bounds[0]
        columns_by_format = defaultdict(list)
        for column in features_by_input:
            columns_by_format[bounds[column]].append(column)
        for column in sorted(set(range(len(bounds))) - features_by_input.keys()):
            source = generator.choice(columns_by_format[bounds[column]] or [column])
            rows[:, column] = generator.permutation(rows[:, source])
        return rows

    def _list_combined_operands(self, node_index: int) -> list[_Location]:
        """Return the operands of a layer, or of a node's channels that combine several inputs."""
        design, node, tensor = self._design, self._design.nodes[node_index], node_index + 1
        center, operands = self._get_center(tensor), set[tuple[int, int]]()
        for channel in range(len(design.bounds[tensor])):
            if node.is_layer or self._count_inputs((tensor, channel, center)) > 1:
                operands.update(node.get_operands_at(channel, center))
        source_channels = list_source_channels(design, node_index)
        return [(*source_channels[operand], position) for operand, position in operands]

    def _count_inputs(self, location: _Location) -> int:
        """Return the number of inputs that a value depends on, or any number above 1."""
        return len(self._dependencies.find_inputs(*location))

    def _get_center(self, tensor: int) -> int:
        height, width = self._design.grids[tensor]
        return height // 2 * width + width // 2
