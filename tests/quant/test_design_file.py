"""The ``design.json`` format. Every release must load the fixtures and reproduce their outputs."""

import json
from copy import deepcopy
from pathlib import Path
from random import Random

import numpy as np
import pytest

from binsum.quant.design import Design
from binsum.support.errors import BinsumError
from tests.images import make_random_image_design
from tests.mutations import corrupt_bytes
from tests.quant.test_design import evaluate_with_python_ints
from tests.strategies import make_random_codes, make_random_design

FORMAT_1 = Path(__file__).with_name("format_1")
TEXT = (FORMAT_1 / "design.json").read_text()
FORMAT_2_TEXT = (FORMAT_1.with_name("format_2") / "design.json").read_text()
EDGE_VALUES = [
    None,
    True,
    "",
    "sum",
    [],
    [[]],
    {},
    1e308,
    1e-320,
    -1,
    0,
    1,
    2,
    3,
    62,
    127,
    -129,
    2**22,
]
EDGE_VALUES += [2**31, 2**61, -(2**61), 2**64]


def test_format_1_stays_readable():
    design = Design.load(FORMAT_1 / "design.json")
    expected = json.loads((FORMAT_1 / "answers.json").read_text())
    codes = design.encode([row["inputs"] for row in expected])
    actual = {
        "codes": codes,
        "scores": design.scores(codes),
        "class": design.evaluate(codes)[:, 0],
        "values": design.decode(design.scores(codes)),
    }
    for key, values in actual.items():
        assert values.tolist() == [row[key] for row in expected]


def test_format_2_stays_readable():
    design = Design.parse_json(FORMAT_2_TEXT.encode(), "design.json")
    codes = [(a, b) for a in range(-8, 8) for b in range(4)]
    expected = [[(a < 0) + b.bit_count() >= 2, a % 2 == 1 and b < 2] for a, b in codes]
    assert design.scores(codes).tolist() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"e8"', '"e"', r"contents\[0\] does not have 8 entries"),
        ('"e8"', '"0e8"', r"contents\[0\] does not have 8 entries"),
        ('"e8"', '"-8"', "damaged at nodes.0.lookup.contents.0"),
        ('"e8", ', "", "node 0: .* length"),
        ("[3, 0, 1]", "[3, 0]", "node 0: .* length"),
        ("[3, 0, 1]", "[3, 0, 2]", "table 0 reads bit 2 of channel 1, whose width is 2"),
        ("[0, 1, 1]", "[0, 1, 2]", "node 0 reads a nonexistent"),
        ("[0, 1, 1]", str([0] * 9), "damaged at nodes.0.lookup.channels.0: .* at most 8"),
    ],
)
def test_damaged_lookups_are_rejected(old, new, message):
    with pytest.raises(BinsumError, match=message):
        Design.parse_json(FORMAT_2_TEXT.replace(old, new, 1).encode(), "design.json")


def test_fixture_covers_every_node_kind():
    kinds = Design.model_json_schema()["properties"]["nodes"]["items"]["discriminator"]["mapping"]
    nodes = (node for text in (TEXT, FORMAT_2_TEXT) for node in json.loads(text)["nodes"])
    assert {node["kind"] for node in nodes} == set(kinds)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 3, "lanes": 4', "has format 3.*Upgrade binsum"),
        ('"format": 1', '"format": 0', "damaged at format"),
        ('"format": 1,', '"format": 1', "is damaged: Invalid JSON"),
        ('"inputs": [', '"inputs": ' + "[" * 10_000, "is damaged: Invalid JSON"),
        ('"bits": 4', '"bits": 4, "endian": "big"', "damaged at inputs.0.endian"),
        ('"scale": 0.5', '"scale": NaN', "damaged at inputs.0.scale"),
        ('"offset": 1,', '"offset": 1.5,', "damaged at nodes.2.sum.neurons.0.offset"),
        ('"sources": [1]', '"sources": [2]', "node 1 reads a nonexistent tensor"),
        ('"members": [1]', '"members": [1]}, {"scale": 0, "members": [9]', "node 2 reads"),
        ('["x", "y", "z"]', '["x"]', "output .* 3 channels"),
        ('"shifts": [4]', '"shifts": [4, 4]', "node 5: .* length"),
        ('"lows": [-1]', '"lows": [3]', "node 5: low=3 .* high=2"),
        (
            '"stride": 2, "dilation": 2, "before": 0, "after": 2',
            '"stride": 4194304, "dilation": 2, "before": 0, "after": 4194304',
            "node 1: .*padded.* 4,194,304",
        ),
    ],
    ids=lambda text: text[:30],
)
def test_damaged_and_newer_files_are_rejected(old, new, message):
    with pytest.raises(BinsumError, match=message):
        Design.parse_json(TEXT.replace(old, new, 1).encode(), "design.json")


def test_missing_file_error_names_the_path(tmp_path):
    with pytest.raises(BinsumError, match=r"Cannot read .*design\.json: No such file"):
        Design.load(tmp_path / "design.json")


def iterate_json_entries(value):
    """Yield every ``(container, key)`` within a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_json_entries(value[key])


def mutate_values(text, rng):
    content = json.loads(text)
    for _ in range(rng.randint(1, 2)):
        container, key = rng.choice(list(iterate_json_entries(content)))
        if rng.random() < 0.2:
            del container[key]
        else:
            container[key] = deepcopy(rng.choice(EDGE_VALUES))
    return json.dumps(content).encode()


@pytest.mark.parametrize("mutate", [mutate_values, corrupt_bytes])
def test_mutated_file_is_rejected_or_has_sound_bounds(mutate):
    rng, trial_count, loaded_count = Random(0), 2000, 0
    designs = (
        make(seed) for make in (make_random_design, make_random_image_design) for seed in range(10)
    )
    texts = [text.encode() for text in [*map(Design.to_json, designs), *[TEXT] * 5]]
    for _ in range(trial_count):
        try:
            design = Design.parse_json(mutate(rng.choice(texts), rng), "design.json")
        except BinsumError:
            continue
        loaded_count += 1
        codes = make_random_codes(design, 3)
        scores, (lows, highs) = design.scores(codes), np.array(design.bounds[-1]).T
        assert ((lows <= scores) & (scores <= highs)).all()
        if not design.pixels:
            assert scores.tolist() == [
                evaluate_with_python_ints(design, row)[-1] for row in codes.tolist()
            ]
    assert 0 < loaded_count < trial_count / 2
