import json
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.quant.design import Axis, Design, Geometry, Grid, Pixels, Pool, Sum, Window
from binsum.quant.design.design import BLOCK_POSITIONS
from binsum.support.errors import BinsumError
from tests.images import make_random_image_design
from tests.strategies import make_linear_design, make_random_codes

SAME = Axis(size=3, kernel=3, before=1, after=1)


def compute_expected_taps(image, node):
    """Return the value of every tap at each output position of one sample, by definition."""
    rows, columns = node.geometry.rows, node.geometry.columns

    def get_starts(axis):
        last = axis.size + axis.after - (axis.kernel - 1) * axis.dilation
        return range(-axis.before, last, axis.stride)

    def read_pixel(row, column):
        inside = 0 <= row < rows.size and 0 <= column < columns.size
        return image[row * columns.size + column] if inside else list(node.padding)

    taps = list(product(range(rows.kernel), range(columns.kernel)))
    return [
        [read_pixel(row + i * rows.dilation, column + j * columns.dilation) for i, j in taps]
        for row, column in product(get_starts(rows), get_starts(columns))
    ]


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_windows_and_pools_follow_their_definition_within_the_bounds(seed):
    design = make_random_image_design(seed)
    tensors = design.evaluate_tensors(make_random_codes(design, 3))
    images = [
        tensor.reshape(3, grid.positions, -1)
        for tensor, grid in zip(tensors, design.grids, strict=True)
    ]
    for node, result, bounds in zip(design.nodes, images[1:], design.bounds[1:], strict=True):
        lows, highs = np.array(bounds).T
        assert ((lows <= result) & (result <= highs)).all()
        source = images[node.sources[0]][1].tolist()
        if node.kind == "pixels":
            assert result[1].ravel().tolist() == [source[0][index] for index in node.inputs]
        elif node.kind == "window":
            pairs = list(zip(node.taps, node.channels, strict=True))
            assert result[1].tolist() == [
                [taps[t][c] for t, c in pairs] for taps in compute_expected_taps(source, node)
            ]
        elif node.kind == "pool":
            combine = np.max if node.operation == "maximum" else np.sum
            assert (
                result[1].tolist() == combine(compute_expected_taps(source, node), axis=1).tolist()
            )


def make_3x3_design(*nodes, outputs):
    design = make_linear_design(np.ones((9, outputs), int))
    pixels = Pixels(height=3, width=3, inputs=range(9))
    return design.model_copy(update={"nodes": (pixels, *nodes)})


def make_full_window(source, geometry):
    return Window(
        sources=(source,), geometry=geometry, padding=(0,), taps=range(9), channels=[0] * 9
    )


def make_box_filter():
    return make_3x3_design(
        make_full_window(1, Geometry(rows=SAME, columns=SAME)),
        Sum.from_matrix(2, np.ones((9, 1), int), np.zeros(1, int)),
        make_full_window(3, Geometry.make_global(Grid(3, 3))),
        outputs=9,
    )


def test_zero_padding_does_not_contribute():
    assert make_box_filter().scores([[1] * 9]).tolist() == [[4, 6, 4, 6, 9, 6, 4, 6, 4]]


def test_sum_pooling_of_maximum_codes_does_not_wrap():
    pool = Pool(
        sources=(1,), geometry=Geometry.make_global(Grid(3, 3)), padding=(0,), operation="sum"
    )
    design = make_3x3_design(pool, outputs=1)
    assert design.scores(np.full((1, 9), 255, np.uint8)).item() == design.bounds[-1][0].high == 2295


def test_blockwise_evaluation_equals_a_single_block(tmp_path):
    make_box_filter().save(tmp_path / "design.json")
    design = Design.load(tmp_path / "design.json")
    codes = make_random_codes(design, BLOCK_POSITIONS // 4)
    assert np.array_equal(design.scores(codes), design.evaluate_tensors(codes)[-1])
    assert design.scores(codes[:0]).shape == (0, 9)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda nodes: nodes[0].update(inputs=[0] * 9), "every input once"),
        (lambda nodes: nodes[0].update(height=1, width=1), "only one position"),
        (
            lambda nodes: nodes[0].update(height=1, width=9),
            r"node 1: .*height=3, width=3.*height=1, width=9",
        ),
        (lambda nodes: nodes[1].update(taps=[9] * 9), "taps must be below 9"),
        (lambda nodes: nodes[1].update(padding=[]), "padding for 0 of 1 channels"),
        (lambda nodes: nodes[1]["geometry"]["rows"].update(kernel=6), "larger than its padded"),
        (lambda nodes: nodes[2].update(sources=[0]), "node 2: .*only reader"),
        (lambda nodes: nodes[3].update(geometry=nodes[1]["geometry"]), "last tensor is an image"),
        (
            lambda nodes: nodes.insert(3, {"kind": "concatenate", "sources": [0]}),
            "node 3: .*only reader",
        ),
        (
            lambda nodes: nodes.extend(
                [
                    {"kind": "concatenate", "sources": [1, 4]},
                    {"kind": "concatenate", "sources": [4]},
                ]
            ),
            r"node 4: .*\(1, 4\).*different sizes",
        ),
    ],
)
def test_damaged_files_are_rejected(tmp_path, mutate, message):
    content = json.loads(make_box_filter().model_dump_json())
    mutate(content["nodes"])
    (tmp_path / "design.json").write_text(json.dumps(content))
    with pytest.raises(BinsumError, match=message):
        Design.load(tmp_path / "design.json")
