"""The hardware side of a job: the schedule that its options request, and the cost model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil

from binsum.boards.board import Resources
from binsum.boards.catalog import find_board
from binsum.boards.synthesis import synthesize_area
from binsum.hdl.fitting import check_input_fits, fit_to_device
from binsum.hdl.folded import FoldedEngine
from binsum.hdl.forecast import forecast_luts
from binsum.hdl.interface import Interface, Port
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import DEFAULT_FAMILY, get_target
from binsum.options import Options
from binsum.quant.cost_model import AddendCosts
from binsum.quant.design import Design, Field
from binsum.quant.tables.model import TableCosts
from binsum.support.errors import BinsumError

DEFAULT_CLOCK = 100.0
TRIALS_BY_EFFORT = {"low": 50, "normal": 500, "high": 3000}
# A folded engine spends one cycle and one instruction on an addend of any width.
FOLDED_COSTS = AddendCosts(per_bit=0.05, per_addend=3.0, per_position=True)
# Folding rarely saves area at an interval up to this many cycles, or two cycles per pixel.
MAX_UNFOLDED_INTERVAL = 32
# A preview is up to this many times as large as a fully trained design of the same accuracy.
PREVIEW_AREA_RATIO = 1.5


def create_schedule(options: Options) -> Schedule:
    """Return the requested schedule. ``fit_schedule`` adapts it to a design and a board."""
    family, clock = options.family or DEFAULT_FAMILY, DEFAULT_CLOCK
    if options.board is not None:
        board = find_board(options.board)
        if options.family not in (None, board.family):
            raise BinsumError(
                f"--family {options.family} conflicts with --board {board.name}, whose family is "
                f"{board.family}. Remove --family."
            )
        family, clock = board.family, board.clock
    port = _load_pinned_port(options.input_format)
    if port and options.interval is not None and options.interval < port.beats:
        raise BinsumError(
            f"--interval {options.interval:,} is less than the {port.beats:,} beats of the input "
            f"that --input-format pins. Set it to at least {port.beats:,}."
        )
    return Schedule(
        family=family,
        stages=options.stages,
        clock=clock if options.clock is None else options.clock,
        interval=options.interval or 1,
        input=port,
        trials=TRIALS_BY_EFFORT[options.effort],
    )


def fit_schedule(design: Design, schedule: Schedule, options: Options) -> Schedule:
    """Return the fastest schedule at which ``design`` fits on ``options.board``, if any."""
    if schedule.input is not None:
        schedule = replace(schedule, input=_adapt_pinned_port(schedule.input, design))
    if options.board is None:
        return schedule
    available = _get_available_resources(options.board, design.inputs)
    fitted = fit_to_device(design, schedule, device=options.board, available=available)
    # A Schedule's interval of 1 means "as short as possible", but --interval 1 is a requirement.
    if options.interval is not None and fitted.interval > options.interval:
        raise BinsumError(
            f"With --interval {options.interval} the design does not fit on {options.board}. It "
            f"fits with --interval {fitted.interval}."
        )
    return fitted


def check_board_capacity(fields: Sequence[Field], schedule: Schedule, options: Options) -> None:
    """Reject inputs that exceed the board's resources regardless of the network's size."""
    if options.board is not None:
        available = _get_available_resources(options.board, fields)
        check_input_fits(
            sum(field.bits for field in fields), schedule, device=options.board, available=available
        )


@dataclass(frozen=True)
class HardwareCostModel:
    """The ``CostModel`` for a network whose largest image has ``position_count`` positions."""

    schedule: Schedule
    options: Options
    position_count: int

    @property
    def default_costs(self) -> AddendCosts:
        return AddendCosts(*get_target(self.schedule.family).costs.unrolled)

    @property
    def table_costs(self) -> TableCosts:
        target = get_target(self.schedule.family)
        size = target.lut_inputs
        return TableCosts(
            size, 1, target.costs.one_bit_addend, lambda bits: ceil((bits - 1) / (size - 1))
        )

    @property
    def has_long_interval(self) -> bool:
        """Whether the interval is long enough for the folded engine to be the smaller one."""
        return self.schedule.interval > max(MAX_UNFOLDED_INTERVAL, 2 * self.position_count)

    def select_costs(self, create_preview: Callable[[float], Design] | None) -> AddendCosts:
        return FOLDED_COSTS if self._predict_folding(create_preview) else self.default_costs

    def estimate_luts(self, design: Design) -> int | None:
        """Estimate at the requested interval, before any folding to fit a board."""
        try:
            if self.has_long_interval:
                return lay_out(design, replace(self.schedule, trials=1, input=None)).estimate().luts
            return forecast_luts(design, self.schedule.family)
        except BinsumError:
            # Only the selected design must be feasible, and its own layout reports the cause.
            return None

    def estimate_scheduled_luts(self, design: Design) -> int:
        """Return a slower estimate, of the engine that would be built."""
        schedule = fit_schedule(design, self.schedule, self.options)
        return lay_out(design, replace(schedule, trials=4)).estimate().luts

    def count_luts(self, design: Design, module_name: str) -> int:
        engine = lay_out(design, fit_schedule(design, self.schedule, self.options))
        return synthesize_area(engine.verilog(module_name), module_name, self.schedule.family).luts

    def _predict_folding(self, create_preview: Callable[[float], Design] | None) -> bool:
        """Return whether a preview is smaller when folded, or exceeds the board unless folded."""
        options, is_slow = self.options, self.has_long_interval
        board_may_fold = options.board and options.stages is None and options.interval != 1
        if create_preview is None or not (is_slow or board_may_fold):
            return is_slow
        design = create_preview(options.effective_max_drop)
        quick_schedule = replace(self.schedule, trials=2, input=None)
        if is_slow and isinstance(lay_out(design, quick_schedule), FoldedEngine):
            return True
        if options.board is None:
            return False
        available = _get_available_resources(options.board, design.inputs)
        return forecast_luts(design, self.schedule.family) > PREVIEW_AREA_RATIO * available.luts


def _get_available_resources(board: str, fields: Sequence[Field]) -> Resources:
    return find_board(board).get_available_resources(sum(field.bits for field in fields))


def _load_pinned_port(input_format: str | None) -> Port | None:
    if input_format is None or not input_format.lower().endswith(".json"):
        return None
    return Interface.load(input_format).input


def _adapt_pinned_port(port: Port, design: Design) -> Port:
    """Return the layout of ``port`` with the input names and operating ranges of ``design``."""
    pairs = zip(port.fields, design.inputs, strict=True)
    fields = tuple(pinned.model_copy(update={"name": field.name}) for pinned, field in pairs)
    return port.model_copy(update={"fields": fields}).copy_ranges(design.inputs)
