"""The command line. Each command is a thin call, whose module is imported only when it runs."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import binsum
from binsum import option_values, parameters
from binsum.parameters import DATA_FORMATS, create_option
from binsum.support.errors import BinsumError

# 1 is an error, and 2 a usage error.
LIMIT_EXCEEDED_STATUS = 3

app = typer.Typer(
    help="Turn a trained neural network into a small FPGA circuit, and verify it bit for bit.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"binsum {version('binsum')}")
        raise typer.Exit


@app.callback()
def _add_global_options(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    folder: Annotated[Path, Option("-o", "--folder", metavar="DIR")] = Path("build/demo"),
) -> None:
    """Train a small digit classifier, then compile, verify and report it."""
    _print_report(binsum.demo(folder), folder)


@app.command()
def compile(
    context: typer.Context,
    model: parameters.Model,
    folder: Annotated[Path, create_option("The build directory.", "-o", "--folder", metavar="DIR")],
    data: Annotated[Path | None, create_option(f"Rows: {DATA_FORMATS}.", metavar="FILE")] = None,
    test: parameters.Test = None,
    validation: parameters.Validation = None,
    max_drop: Annotated[
        float | None,
        create_option("The maximum accuracy drop, in points (default 1).", metavar="P"),
    ] = None,
    luts: Annotated[
        int | None, create_option("Instead: the most accurate design within N LUTs.", metavar="N")
    ] = None,
    exact: Annotated[
        bool, Option("--exact", help="Instead: keep a quantized model unchanged.")
    ] = False,
    max_disagreement: Annotated[
        float | None,
        create_option("Another class than the model's on at most P% of rows.", metavar="P"),
    ] = None,
    false_positives: parameters.FalsePositives = None,
    method: Annotated[option_values.Method | None, create_option(parameters.METHOD)] = None,
    activation: parameters.Activation = "keep",
    max_inputs: parameters.MaxInputs = None,
    max_fan_in: parameters.MaxFanIn = None,
    effort: parameters.Effort = "normal",
    seed: parameters.Seed = 0,
    output: parameters.Output = None,
    name: parameters.Name = None,
    family: parameters.Family = None,
    board: parameters.Board = None,
    interval: parameters.Interval = None,
    stages: parameters.Stages = None,
    clock: parameters.Clock = None,
    input_format: parameters.InputFormat = None,
    input_range: parameters.InputRange = None,
    input_mean: parameters.Mean = None,
    input_std: parameters.Std = None,
    label: parameters.Label = None,
    task: parameters.Task = None,
    save_rows: parameters.SaveRows = False,
) -> None:
    """Write a build directory: the design, its Verilog and its interface."""
    report = binsum.compile(**context.params | _parse_normalization(input_mean, input_std)).report
    _print_report(report, folder)
    if report.exceeds_max_drop:
        raise typer.Exit(LIMIT_EXCEEDED_STATUS)


@app.command()
def sweep(
    context: typer.Context,
    model: parameters.Model,
    data: parameters.Data,
    folder: Annotated[
        Path, create_option("The output directory.", "-o", "--folder", metavar="DIR")
    ],
    test: parameters.Test = None,
    validation: parameters.Validation = None,
    points: Annotated[int, Option(help="The number of designs.", metavar="N")] = 8,
    max_drop: Annotated[
        float | None,
        create_option("The smallest design's approximate drop (default 5).", metavar="P"),
    ] = None,
    scheduler: Annotated[
        str | None, create_option("A Dask scheduler (default: the local cores).", metavar="ADDRESS")
    ] = None,
    false_positives: parameters.FalsePositives = None,
    method: Annotated[Literal["priced", "round"] | None, create_option(parameters.METHOD)] = None,
    activation: parameters.Activation = "keep",
    max_inputs: parameters.MaxInputs = None,
    max_fan_in: parameters.MaxFanIn = None,
    effort: parameters.Effort = "normal",
    seed: parameters.Seed = 0,
    output: parameters.Output = None,
    name: parameters.Name = None,
    family: parameters.Family = None,
    interval: parameters.Interval = None,
    stages: parameters.Stages = None,
    clock: parameters.Clock = None,
    input_format: parameters.InputFormat = None,
    input_range: parameters.InputRange = None,
    input_mean: parameters.Mean = None,
    input_std: parameters.Std = None,
    label: parameters.Label = None,
    task: parameters.Task = None,
    save_rows: parameters.SaveRows = False,
) -> None:
    """Find the Pareto front of accuracy against area, with a build directory for each point."""
    print(binsum.sweep(**context.params | _parse_normalization(input_mean, input_std)))


@app.command()
def verify(
    folder: parameters.BuildDirectory,
    data: Annotated[
        Path | None,
        create_option("Real rows to simulate besides the generated ones.", metavar="FILE"),
    ] = None,
    label: parameters.Label = None,
    netlist: Annotated[bool, Option("--netlist", help="Simulate Yosys's netlist.")] = False,
    family: parameters.Family = None,
    four_state: Annotated[
        bool, Option("--four-state", help="Detect X values, with Icarus.")
    ] = False,
    seed: parameters.Seed = 0,
) -> None:
    """Simulate the Verilog against the reference, bit for bit."""
    verdict = binsum.verify(
        folder, data, label=label, netlist=netlist, family=family, four_state=four_state, seed=seed
    )
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in verdict.rows.items() if count)
    print(f"Verified: bit-exact in a simulation of {verdict.vectors:,} rows ({kinds}).")


@app.command()
def report(
    folder: parameters.BuildDirectory,
    family: parameters.Family = None,
    baselines: Annotated[
        bool, Option("--baselines", help="Synthesize the baselines too. This is slow.")
    ] = False,
) -> None:
    """Synthesize, and show accuracy, area and savings."""
    _print_report(binsum.report(folder, family=family, baselines=baselines), folder)


@app.command()
def predict(
    folder: parameters.BuildDirectory,
    data: parameters.Data,
    on: Annotated[
        Literal["reference", "rtl", "board"], Option(help="What computes the outputs.")
    ] = "reference",
    port: Annotated[str | None, create_option("The board's serial port.", metavar="DEVICE")] = None,
    board: Annotated[
        str | None,
        create_option(
            "The board on --port, if its bitstreams differ in baud rate.", metavar="NAME"
        ),
    ] = None,
    label: parameters.Label = None,
    flags: Annotated[
        bool,
        Option("--flags", help="Add a last column: 1 if an input is outside its operating range."),
    ] = False,
) -> None:
    """Print a line for each row: its class label, or real values with commas.

    A classifier that was compiled with --output scores gives those, in the order of the labels in
    interface.json.
    """
    from binsum.commands.predict import write_predictions

    write_predictions(
        binsum.predict(folder, data, on=on, port=port, board=board, label=label, flags=flags),
        sys.stdout,
    )


@app.command()
def build(
    context: typer.Context,
    folder: parameters.BuildDirectory,
    board: parameters.Board = None,
    clock: Annotated[
        float | None, create_option("The clock (default: the one compiled for).", metavar="MHZ")
    ] = None,
    baud: Annotated[int, Option(help="The serial port's rate.", metavar="N")] = 1_000_000,
    rx_pin: Annotated[
        str | None, create_option("The FPGA's RX pin (default: the USB bridge's).", metavar="PIN")
    ] = None,
    tx_pin: Annotated[
        str | None, create_option("The FPGA's TX pin (default: the USB bridge's).", metavar="PIN")
    ] = None,
    program: Annotated[
        bool, Option("--program", help="Load it with openFPGALoader. Overwrites an iCE40's flash.")
    ] = False,
) -> None:
    """Make a bitstream, and show its area and highest clock after routing."""
    print(binsum.build(**context.params))


@app.command()
def boards() -> None:
    """List the boards."""
    from binsum.commands.build import format_boards

    print(format_boards())


@app.command()
def train(
    context: typer.Context,
    data: Annotated[Path, Argument(help=f"Labelled rows: {DATA_FORMATS}.", metavar="FILE")],
    output: Annotated[
        Path, create_option("The model to write.", "-o", "--model", metavar="MODEL.onnx")
    ],
    label: parameters.Label = None,
    task: parameters.Task = None,
    hidden: Annotated[str, Option(help="Neurons per hidden layer.", metavar="N[,N...]")] = "64,32",
    activation: Annotated[
        Literal["relu", "tanh", "threshold"], Option(help="The hidden neurons.")
    ] = "relu",
    quadratic: Annotated[
        bool, Option("--quadratic", help="The first adders also read products of two inputs.")
    ] = False,
    balance: Annotated[
        bool | None, create_option("Weight all classes equally (default: if one is rare).")
    ] = None,
    held_out: Annotated[float, Option(help="The fraction of rows for evaluation.")] = 0.1,
    steps: Annotated[
        int | None, create_option("Training steps, of 256 rows each.", metavar="N")
    ] = None,
    seed: parameters.Seed = 0,
) -> None:
    """Train a network on a table, and write it as ONNX."""
    context.params["hidden"] = _parse_numbers("--hidden", hidden, int)
    print(binsum.train(**context.params))


@app.command()
def explain(
    context: typer.Context,
    model: parameters.Model,
    data: parameters.Data,
    validation: parameters.Validation = None,
    max_drop: Annotated[
        float, Option(help="The maximum drop with fewer inputs, in points.", metavar="P")
    ] = 1.0,
    json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    input_mean: parameters.Mean = None,
    input_std: parameters.Std = None,
    label: parameters.Label = None,
    task: parameters.Task = None,
    seed: parameters.Seed = 0,
) -> None:
    """Rank the inputs, and find inactive neurons and the smallest sufficient set of inputs."""
    del context.params["json"]
    explanation = binsum.explain(**context.params | _parse_normalization(input_mean, input_std))
    print(explanation.to_json() if json else explanation)


def _parse_numbers(flag: str, text: str, number_type: type[int] | type[float]) -> list[float]:
    try:
        return [number_type(part) for part in text.split(",") if part.strip()]
    except ValueError:
        noun = "integers" if number_type is int else "numbers"
        raise BinsumError(f"{flag} takes {noun} with commas between them, not {text!r}.") from None


def _print_report(report: object, folder: Path) -> None:
    from binsum.reports.schema import HTML_FILE
    from binsum.support.progress import log_info

    print(report, flush=True)
    log_info(f"\n{folder / HTML_FILE} has this report with charts.")


def _parse_normalization(mean: str | None, std: str | None) -> dict[str, Any]:
    return {
        f"input_{name}": None if text is None else _parse_numbers(f"--input-{name}", text, float)
        for name, text in (("mean", mean), ("std", std))
    }


def main() -> None:
    # The matrices are small, so more threads would only wait for each other.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app()
    except (BinsumError, OSError) as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: Out of memory. Give fewer rows, or use --effort low.")
