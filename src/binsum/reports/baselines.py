"""Baselines: the area of simpler designs of the same network, for comparison."""

import gzip
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pydantic

from binsum.boards.synthesis import synthesize_area
from binsum.hdl.cost_model import extrapolate_luts
from binsum.hdl.engine import Engine
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import get_target
from binsum.quant.design import Design
from binsum.reports.schema import (
    BASELINES_FILE,
    Baseline,
    BaselineName,
    NetworkSize,
    compute_savings,
)
from binsum.support.errors import BinsumError
from binsum.support.progress import log_info, show_progress

# In addend bits. Laying out a larger network would take seconds, and synthesizing one that is too
# large to save would take hours.
MAX_LAYOUT_BITS, MAX_SAVED_BITS = 30_000, 400_000

Designs = Mapping[BaselineName, Design]
_DESIGNS = pydantic.TypeAdapter(dict[BaselineName, Design])


def serialize_designs(designs: Designs) -> bytes:
    return gzip.compress(_DESIGNS.dump_json(dict(designs)), compresslevel=1, mtime=0)


def deserialize_designs(content: bytes) -> dict[BaselineName, Design]:
    try:
        return _DESIGNS.validate_json(gzip.decompress(content))
    except (OSError, EOFError, ValueError) as error:
        raise BinsumError(f"{BASELINES_FILE} is damaged. Compile the model again.") from error


def estimate_baselines(
    baselines: Sequence[Baseline], designs: Designs, family: str
) -> tuple[Baseline, ...]:
    """Return ``baselines`` with new estimates for ``family``, without another family's counts."""

    def estimate_baseline(baseline: Baseline) -> Baseline:
        size, unshared_luts = baseline.size, None
        if size and size.bits > MAX_LAYOUT_BITS:
            luts = estimate_luts_from_size(size, family)
        else:
            design, quick = designs[baseline.name], Schedule(family=family, trials=1)
            luts = _lay_out_baseline(design, quick).estimate().luts
            if baseline.name == "design":
                unshared_luts = (
                    _lay_out_baseline(design, replace(quick, sharing=False)).estimate().luts
                )
        count = baseline.luts if baseline.family == family else None
        changes = {"estimated_luts": luts, "unshared_luts": unshared_luts, "luts": count}
        return baseline.model_copy(update=changes | {"family": family})

    return compute_savings([estimate_baseline(baseline) for baseline in baselines])


def synthesize_baselines(baselines: Sequence[Baseline], designs: Designs) -> tuple[Baseline, ...]:
    """Return ``baselines`` with Yosys's LUT count for each one that is small enough."""

    def synthesize_baseline(baseline: Baseline) -> Baseline:
        if baseline.size and baseline.size.bits > MAX_SAVED_BITS:
            log_info(
                f"The baseline {baseline.name!r} is too large to synthesize, and stays an estimate."
            )
            return baseline
        with show_progress(f"Synthesizing the baseline {baseline.name!r}"):
            engine = _lay_out_baseline(designs[baseline.name], Schedule(family=baseline.family))
            luts = synthesize_area(engine.verilog("baseline"), "baseline", baseline.family).luts
        return baseline.model_copy(update={"luts": luts})

    return compute_savings([synthesize_baseline(baseline) for baseline in baselines])


def estimate_luts_from_size(size: NetworkSize, family: str) -> int:
    return extrapolate_luts(
        get_target(family), addend_bits=size.bits, signed_digit_count=size.digits
    )


def _lay_out_baseline(design: Design, schedule: Schedule) -> Engine:
    # Line buffers are registers, so a design with images cannot be combinational.
    return lay_out(design, schedule if design.pixels else replace(schedule, stages=0))
