"""What all engines have in common."""

import pytest

from binsum.hdl.engine import Engine
from binsum.hdl.folded.engine import FoldedEngine
from binsum.hdl.layout import lay_out
from binsum.hdl.rate_limiting.engine import RateLimitedEngine
from binsum.hdl.resources import Resources
from binsum.hdl.schedule import Schedule
from binsum.hdl.streaming.engine import StreamedCircuit
from binsum.hdl.unrolled.engine import UnrolledEngine
from binsum.support.errors import BinsumError
from tests.images import make_random_image_design
from tests.strategies import make_linear_design

SMALL = make_linear_design([[3, -1], [-2, 5]], kind="class")
CASES = {
    UnrolledEngine: (SMALL, Schedule()),
    RateLimitedEngine: (SMALL, Schedule(interval=2)),
    FoldedEngine: (SMALL, Schedule(interval=20, fold=True)),
    StreamedCircuit: (make_random_image_design(0), Schedule()),
}


def test_every_engine_class_has_a_case():
    assert set(Engine.__subclasses__()) == set(CASES)


@pytest.mark.parametrize("engine_class", CASES)
def test_a_subprocess_writes_the_same_verilog(monkeypatch, engine_class):
    engine = lay_out(*CASES[engine_class])
    assert type(engine) is engine_class
    expected = engine.verilog("net")
    monkeypatch.setattr("binsum.hdl.engine.SUBPROCESS_MIN_LUTS", -1)
    monkeypatch.delattr("binsum.hdl.engine.write_verilog")
    assert engine.verilog("net") == expected
    with pytest.raises(BinsumError, match="'wire'"):
        engine.verilog("wire")


@pytest.mark.parametrize("engine_class", CASES)
def test_both_breakdowns_add_up_to_the_estimate(engine_class):
    estimate = lay_out(*CASES[engine_class]).estimate()
    for breakdown in (estimate.by_node, estimate.by_kind):
        assert vars(sum(breakdown.values(), Resources())).items() <= vars(estimate).items()
