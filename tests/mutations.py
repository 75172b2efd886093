"""Fault injection: corrupted files, and designs with one changed parameter."""

from binsum.quant.design import Neuron, Requantize, Sum, Table, Thresholds


def corrupt_bytes(content, random):
    """Return ``content`` truncated, or with a few bytes replaced, deleted or duplicated."""
    content = bytearray(content)
    for _ in range(random.randint(1, 3)):
        offset, byte = random.randrange(len(content) + 1), bytes([random.randrange(256)])
        edits = [(1, byte), (1, b""), (0, content[offset : offset + 8]), (len(content), b"")]
        length, replacement = random.choices(edits, [12, 1, 1, 1])[0]
        content[offset : offset + length] = replacement
    return bytes(content)


def generate_mutants(design):
    """Yield each copy of ``design`` with one offset, weight, limit, level or entry off by one."""
    for index, node in enumerate(design.nodes):
        for field, channel, value in _generate_changes(node):
            values = _replace_item(getattr(node, field), channel, value)
            nodes = _replace_item(design.nodes, index, node.model_copy(update={field: values}))
            yield design.model_copy(update={"nodes": nodes})


def _generate_changes(node):
    """Yield the name of a field, a channel, and a new value for that channel."""
    match node:
        case Sum():
            for channel, neuron in enumerate(node.neurons):
                terms = list(neuron.compute_weights().items())
                yield "neurons", channel, Neuron.from_terms(terms, neuron.offset + 1)
                for operand, _ in terms:
                    changed = Neuron.from_terms([*terms, (operand, 1)], neuron.offset)
                    yield "neurons", channel, changed
        case Requantize():
            for channel, (low, high) in enumerate(zip(node.lows, node.highs, strict=True)):
                yield from [("lows", channel, low + 1), ("highs", channel, high - 1)]
        case Thresholds() | Table():
            field = "levels" if isinstance(node, Thresholds) else "entries"
            for channel, values in enumerate(getattr(node, field)):
                for index, value in enumerate(values):
                    yield field, channel, _replace_item(values, index, value + 1)


def _replace_item(items, index, value):
    return (*items[:index], value, *items[index + 1 :])
