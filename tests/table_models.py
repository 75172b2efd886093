"""A generator of random table models."""

from random import Random

from binsum.quant.design import Field
from binsum.quant.tables.emission import emit_design
from binsum.quant.tables.model import Comparator, InputBit, Table, TableModel, Term
from tests.strategies import make_output


def make_random_feature(rng, fields, lut_size):
    """Return an input bit, a threshold, or a comparator of two inputs that fits one LUT."""
    index, choice = rng.randrange(len(fields)), rng.random()
    field = fields[index]
    if choice < 0.3:
        return InputBit(index, rng.randrange(field.bits))
    if choice < 0.85:
        shift = rng.randrange(field.bits)
        return Comparator(
            (Term(index, shift),), rng.randint((field.low >> shift) + 1, field.high >> shift)
        )
    terms = tuple(
        Term(k, max(fields[k].bits - lut_size // 2, 0), rng.choice([1, -1]))
        for k in (index, rng.randrange(len(fields)))
    )
    values = (
        sign * (rng.randint(fields[k].low, fields[k].high) >> shift) for k, shift, sign in terms
    )
    return Comparator(terms, sum(values))


def make_random_model(
    seed, *, widths=(1, 4, 8, 12, 32), feature_count=16, table_count=12, lut_size=6, score_count=3
):
    """Return a model with an input for each of ``widths``. A fifth of its tables read tables."""
    rng = Random(seed)
    fields = tuple(
        Field(name=f"x{index}", bits=bits, signed=rng.random() < 0.5)
        for index, bits in enumerate(widths)
    )
    features = tuple(make_random_feature(rng, fields, lut_size) for _ in range(feature_count))
    tables, readable_count = [], table_count // 5
    for index in range(table_count):
        signal_count = feature_count + readable_count * (index >= table_count - readable_count)
        pin_count = rng.choice([lut_size] * 4 + [rng.randint(1, lut_size)])
        pins = tuple(rng.sample(range(signal_count), pin_count))
        weight = rng.choice([0, 0, 1] if index < readable_count else [1, 1, 1, 2])
        contents = rng.getrandbits(1 << pin_count)
        tables.append(Table(pins, contents, rng.randrange(score_count), weight))
    offsets = tuple(rng.randint(-3, 3) for _ in range(score_count))
    return TableModel(fields, features, tuple(tables), offsets, rng.uniform(0.1, 2))


def make_table_design(seed, *, kind="scores", **sizes):
    model = make_random_model(seed, **sizes)
    return emit_design(model, make_output(len(model.offsets), kind))
