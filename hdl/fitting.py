"""Selection of the fastest engine that fits a device."""

from dataclasses import replace

from binsum.hdl.engine import Engine
from binsum.hdl.folded.engine import FoldedEngine
from binsum.hdl.layout import QUICK_TRIALS, EngineFactory
from binsum.hdl.resources import Resources
from binsum.hdl.schedule import MAX_INTERVAL, Schedule
from binsum.hdl.targets import Target
from binsum.quant.design import Design
from binsum.quant.design.analysis import count_operands, find_layers
from binsum.support.errors import BinsumError

# In a design that is large enough for this to matter, no addend's instruction is shorter.
MIN_INSTRUCTION_BITS = 8
# Area is not monotonic in the interval, but no shorter interval recovers this much excess.
MAX_SEARCH_UTILIZATION = 1.5
# The search ends when it has bracketed the minimum interval to within this factor.
INTERVAL_TOLERANCE = 1.02


def _estimate_device_usage(engine: Engine) -> Resources:
    """Return the resources that ``engine`` occupies, which can exceed the synthesized LUTs."""
    area, ports = engine.estimate(), engine.ports
    luts = area.luts
    lut_ram = engine.schedule.target.memories.lut_ram
    if isinstance(engine, FoldedEngine) and lut_ram:
        luts = max(luts, round(engine.ram_luts / lut_ram.fraction))
    used = Resources(luts, area.flip_flops, area.rams)
    return _add_placement_overhead(
        used, ports.input.width + ports.output.width, engine.schedule.target
    )


def _add_placement_overhead(used: Resources, beat_bits: int, target: Target) -> Resources:
    """Add the registers for ``beat_bits``, and the LUTs that unpacked flip-flops make unusable."""
    luts = used.luts
    if target.unpacked_flip_flops:
        luts += round(target.unpacked_flip_flops * used.flip_flops) + beat_bits
    return Resources(luts, used.flip_flops + beat_bits, used.rams)


class _IntervalSearch:
    """Caches the usage and the schedule of the smaller engine at each interval that was tried."""

    def __init__(self, design: Design, schedule: Schedule, available: Resources) -> None:
        self.design, self.schedule, self.available = design, schedule, available
        self.factory = EngineFactory(
            design, replace(schedule, trials=min(schedule.trials, QUICK_TRIALS))
        )
        self.usages: dict[int, tuple[Resources, Schedule]] = {}

    def estimate_usage(self, interval: int) -> Resources:
        if interval not in self.usages:
            factory, schedule = self.factory, replace(self.schedule, interval=interval)
            engines: dict[bool | None, Engine] = {}
            if interval > 1 and interval >= factory.folding_plan.min_interval:
                engines[True] = factory.make_folded(interval)
            if factory.min_unfolded_luts <= self.available.luts and factory.can_unfold(interval):
                engines[False if interval > 1 else None] = factory.make_unfolded(interval)
            usages = (
                (_estimate_device_usage(engine), replace(schedule, fold=fold))
                for fold, engine in engines.items()
            )
            too_large = (
                Resources(max(factory.min_unfolded_luts, self.available.luts + 1), 0, 0),
                schedule,
            )
            self.usages[interval] = min(
                usages,
                key=lambda candidate: candidate[0].compute_utilization(self.available),
                default=too_large,
            )
        return self.usages[interval][0]

    def is_feasible(self, interval: int) -> bool:
        return self.estimate_usage(interval).compute_utilization(self.available) <= 1

    def find_min_interval(self) -> int | None:
        """Return the minimum interval above 1 that fits, or None."""
        pinned = self.schedule.input
        min_interval = max(self.factory.folding_plan.min_interval, pinned.beats if pinned else 2, 2)
        # Memories are smallest when one sample has left before the next one starts.
        slowest = self.factory.make_folded(MAX_INTERVAL).ports
        feasible, interval = None, min(slowest.input.beats + slowest.latency, MAX_INTERVAL)
        while (
            interval >= min_interval
            and self.estimate_usage(interval).compute_utilization(self.available)
            < MAX_SEARCH_UTILIZATION
        ):
            feasible = interval if self.is_feasible(interval) else feasible
            interval //= 2
        if feasible is None:
            return None
        infeasible = max(feasible // 2, min_interval - 1)
        while feasible > max(infeasible + 1, infeasible * INTERVAL_TOLERANCE):
            middle = (feasible + infeasible) // 2
            feasible, infeasible = (
                (middle, infeasible) if self.is_feasible(middle) else (feasible, middle)
            )
        return feasible


def fit_to_device(
    design: Design, schedule: Schedule, *, device: str, available: Resources
) -> Schedule:
    """Return ``schedule`` with the minimum interval at which the estimate fits ``device``.

    If ``schedule`` sets the stages or the interval and does not fit, raise a ``BinsumError``.
    """
    requested = schedule.interval
    capacity_text = f"{device} provides {available}"
    hint = "Raise --max-drop, or choose a larger board."
    addends = sum(count_operands(design, index) for index in find_layers(design))
    required = addends * MIN_INSTRUCTION_BITS
    capacity = schedule.target.memories.compute_rom_capacity(available)
    search = _IntervalSearch(design, schedule, available)
    if required > capacity and search.factory.min_unfolded_luts > available.luts:
        raise BinsumError(
            f"The design's {addends:,} weights need over {required:,} bits of memory, and "
            f"{capacity_text}, which hold {capacity:,} bits. {hint}"
        )
    if search.is_feasible(requested):
        return search.usages[requested][1]
    if schedule.stages is not None:
        raise BinsumError(
            f"With --stages the design needs an estimated {search.estimate_usage(1)} or more, and "
            f"{capacity_text}. Leave out --stages, so that it can be folded."
        )
    interval = search.find_min_interval()
    if interval is None:
        slow = (usage for key, (usage, _) in search.usages.items() if key > 1)
        smallest = min(slow, key=lambda usage: usage.compute_utilization(available))
        raise BinsumError(
            f"Even folded, the design needs an estimated {smallest}, and {capacity_text}. {hint}"
        )
    if 1 < requested < search.factory.folding_plan.min_interval:
        raise BinsumError(
            f"No engine for this design on {device} reaches an interval of {requested:,}. It fits "
            f"with --interval {interval}."
        )
    if requested > 1:
        raise BinsumError(
            f"At an interval of {requested:,} the design needs an estimated "
            f"{search.estimate_usage(requested)}, and {capacity_text}. It fits with "
            f"--interval {interval}."
        )
    return search.usages[interval][1]


def check_input_fits(
    input_bits: int, schedule: Schedule, *, device: str, available: Resources
) -> None:
    """Reject inputs that no pruning could make fit: a pruned input keeps its field in a frame."""
    if available.rams < 0:
        raise BinsumError(
            f"A sample has {input_bits:,} bits, and to hold one takes {-available.rams:,} more "
            f"block RAMs than {device} has. Choose a narrower --input-format, or a larger board."
        )
    if schedule.input:
        width, hint = schedule.input.width, "Pin an interface with narrower beats"
    elif schedule.interval > 1:
        width, hint = input_bits // schedule.interval, "Set a longer --interval"
    elif schedule.stages is not None:
        width, hint = input_bits, "Leave out --stages, so that the design can be folded"
    else:
        return
    required = _add_placement_overhead(Resources(0, 0, 0), width, schedule.target)
    if required.compute_utilization(available) > 1:
        raise BinsumError(
            f"To hold one beat of {width:,} bits takes {required}, and {device} provides "
            f"{available}. {hint}."
        )
