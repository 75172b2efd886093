"""The command-line arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from binsum import option_values
from binsum.hdl.targets import TARGETS


def create_option(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, show_default=False)


DATA_FORMATS = "CSV, .xlsx, Parquet, .npz with x and y, .npy, or - for standard input"
METHOD = "The quantization method (default priced)."
Model = Annotated[Path, Argument(help="An ONNX file.")]
BuildDirectory = Annotated[Path, Argument(help="A build directory.", metavar="DIR")]
Data = Annotated[Path, create_option(f"Rows: {DATA_FORMATS}.", metavar="FILE")]
Validation = Annotated[
    Path | None,
    create_option("Rows that the model never saw, to select the design on.", metavar="FILE"),
]
Label = Annotated[str | None, create_option("The label column of a table.", metavar="COLUMN")]
Task = Annotated[
    option_values.Task | None, create_option("What the outputs mean, if the model does not say.")
]
Mean = Annotated[
    str | None,
    create_option("The mean that training subtracted from the inputs.", metavar="M[,M...]"),
]
Std = Annotated[
    str | None, create_option("The standard deviation that it divided them by.", metavar="S[,S...]")
]
Seed = Annotated[int, Option(help="The same seed gives the same result.", metavar="N", min=0)]
Family = Annotated[
    str | None, create_option("The FPGA family (default xc7).", metavar="|".join(TARGETS))
]
Board = Annotated[str | None, create_option("A name from binsum boards.", metavar="NAME")]
Test = Annotated[Path | None, create_option("Rows that are only evaluated.", metavar="FILE")]
FalsePositives = Annotated[
    float | None,
    create_option("Keep the true-positive rate at this false-positive rate.", metavar="RATE"),
]
Activation = Annotated[option_values.Activation, Option(help="The hidden neurons.")]
MaxInputs = Annotated[int | None, create_option("Read at most N inputs.", metavar="N")]
MaxFanIn = Annotated[int | None, create_option("At most K inputs a neuron.", metavar="K")]
Effort = Annotated[
    option_values.Effort, Option(help="More effort is slower and gives smaller designs.")
]
Output = Annotated[
    option_values.Output | None,
    create_option(
        "What the port carries: a classifier's class (default), or an autoencoder's error."
    ),
]
Name = Annotated[
    str | None, create_option("The top module (default: from MODEL).", "--name", metavar="NAME")
]
Interval = Annotated[
    int | None, create_option("The initiation interval: a sample every N cycles.", metavar="N")
]
Stages = Annotated[
    int | None, create_option("Exactly N cycles of latency; 0 is combinational.", metavar="N")
]
Clock = Annotated[
    float | None, create_option("Pipeline for this clock (default 100).", metavar="MHZ")
]
SaveRows = Annotated[
    bool, Option("--save-rows", help="Save real rows for verify, and true values for the report.")
]
InputFormat = Annotated[
    str | None, create_option("The ports: u8, s16.10, ... or an interface.json.", metavar="F")
]
InputRange = Annotated[
    list[str] | None,
    create_option(
        "The operating range of all inputs, or of one. Repeatable.", metavar="[NAME=]LOW:HIGH"
    ),
]
