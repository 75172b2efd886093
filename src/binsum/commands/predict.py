"""The ``predict`` command: run rows through the reference, the Verilog or a board."""

import csv
import os
from typing import Any, Literal, NamedTuple, TextIO, overload

import numpy as np
from numpy.typing import NDArray

from binsum.build_directory import Build
from binsum.quant.data.reading import read_data
from binsum.quant.design import Design, Integers
from binsum.quant.design.encoding import encode_rows, find_clipped_rows
from binsum.support.choices import check_choice
from binsum.support.errors import BinsumError
from binsum.support.progress import emit_heartbeat, log_info, show_progress

ROWS_PER_WRITE = 1 << 12

Backend = Literal["reference", "rtl", "board"]


class FlaggedPredictions(NamedTuple):
    """For each row, its prediction and whether an input is outside its operating range."""

    predictions: NDArray[Any]
    out_of_range: NDArray[np.bool_]


@overload
def predict(
    folder: str | os.PathLike[str],
    data: object,
    *,
    on: Backend = ...,
    port: str | None = ...,
    board: str | None = ...,
    label: str | None = ...,
    flags: Literal[False] = ...,
) -> NDArray[Any]: ...
@overload
def predict(
    folder: str | os.PathLike[str],
    data: object,
    *,
    on: Backend = ...,
    port: str | None = ...,
    board: str | None = ...,
    label: str | None = ...,
    flags: Literal[True],
) -> FlaggedPredictions: ...
@overload
def predict(
    folder: str | os.PathLike[str],
    data: object,
    *,
    on: Backend = ...,
    port: str | None = ...,
    board: str | None = ...,
    label: str | None = ...,
    flags: bool,
) -> NDArray[Any] | FlaggedPredictions: ...
@emit_heartbeat()
def predict(
    folder: str | os.PathLike[str],
    data: object,
    *,
    on: Backend = "reference",
    port: str | None = None,
    board: str | None = None,
    label: str | None = None,
    flags: bool = False,
) -> NDArray[Any] | FlaggedPredictions:
    """Return, for each row of ``data``, its class label as text or a row of real values.

    With ``flags``, also return whether each row has an input outside its operating range: the
    backend's flag, or a value that had to be clipped to fit the port.

    With ``on="board"``, ``port`` is opened at the baud rate that the bitstream was built with.
    ``board`` selects the bitstream, and is required only if several differ in their rates.
    """
    check_choice("backend for --on", on, Backend)
    if (on == "board") != (port is not None):
        raise BinsumError("--on board and --port DEVICE go together. Give both or neither.")
    if board is not None and on != "board":
        raise BinsumError(f"--board {board} has no effect with --on {on}. It needs --on board.")
    build = Build.open(folder)
    design, interface = build.design, build.interface
    if flags and not interface.out_of_range:
        raise BinsumError(
            f"--flags needs operating ranges, and the inputs of {build.path} have none. Compile "
            "the model again, or remove --flags."
        )
    codes, is_clipped = read_codes(design, data, label)
    if edit_warning := build.describe_edits():
        log_info(edit_warning)
    if port is not None:
        from binsum.bitstream_records import get_baud
        from binsum.boards.serial.host import run_on_board

        baud = get_baud(build, board)
        outputs, is_flagged = run_on_board(port, design, interface, codes, baud=baud)
    elif on == "rtl":
        from binsum.sim import run_with_flags

        outputs, is_flagged = run_with_flags(build.verilog_path, interface, codes)
        build.check_current()
    else:
        with show_progress("Evaluating the rows"):
            outputs, is_flagged = design.evaluate(codes), design.is_out_of_range(codes)
    predictions = _decode_outputs(design, outputs)
    if interface.out_of_range:
        _log_flagged_rows(is_flagged, is_clipped, has_flag_column=flags)
    return FlaggedPredictions(predictions, is_flagged | is_clipped) if flags else predictions


def _log_flagged_rows(
    is_flagged: NDArray[np.bool_], is_clipped: NDArray[np.bool_], *, has_flag_column: bool
) -> None:
    if not (row_count := np.count_nonzero(is_flagged | is_clipped)):
        return
    message = (
        f"Rows flagged for an input outside its operating range: {row_count:,} of "
        f"{len(is_flagged):,}. There, the design may differ from its source model."
    )
    if hidden_count := row_count - np.count_nonzero(is_flagged):
        message += (
            f" On {hidden_count:,} of them m_axis_tuser is 0, because clipping hid the value."
        )
    log_info(message if has_flag_column else f"{message} --flags marks them.")


def _decode_outputs(design: Design, outputs: Integers) -> NDArray[Any]:
    if design.output.kind != "class":
        return design.decode(outputs)
    if (class_index := outputs.max(initial=0)) >= len(design.output.names):
        raise BinsumError(
            f"The hardware output class index {class_index}, a class that does not exist. Run "
            "binsum verify."
        )
    labels: NDArray[Any] = np.array(design.output.names, object)[outputs[:, 0]]
    return labels


def read_codes(
    design: Design, data: object, label: str | None
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the rows of ``data`` as input port codes, and whether each had a value clipped."""
    names, output_count = [field.name for field in design.inputs], len(design.output.names)
    samples = read_data(
        data,
        input_count=len(names),
        input_names=names,
        label=label,
        output_count=output_count,
        keep_labels=False,
    )
    codes, clip_counts = encode_rows(design.inputs, samples.inputs)
    for note in samples.notes:
        log_info(note)
    if not clip_counts.any():
        return codes, np.zeros(len(codes), bool)
    log_info(
        f"{clip_counts.sum():,} values lay outside their ports' range and were clipped, most of "
        f"them in the input {names[clip_counts.argmax()]!r}."
    )
    return codes, find_clipped_rows(design.inputs, samples.inputs, codes)


def write_predictions(result: NDArray[Any] | FlaggedPredictions, file: TextIO) -> None:
    """Write the result of ``predict`` to ``file``, as CSV without a header. Flags come last."""
    predictions, *flags = result if isinstance(result, FlaggedPredictions) else [result]
    if predictions.ndim == 1:
        columns = [predictions, *(column.astype(int).tolist() for column in flags)]
        csv.writer(file, lineterminator="\n").writerows(zip(*columns, strict=True))
        return
    if flags:
        predictions = np.column_stack([predictions, *flags])
    # Formatting real values in Python takes several times longer than simulating them.
    import pyarrow as pa
    import pyarrow.compute as pc

    for start in range(0, len(predictions), ROWS_PER_WRITE):
        # The values are scaled small integers, so few are distinct, and each is formatted once.
        values = pa.array(predictions[start : start + ROWS_PER_WRITE].ravel()).dictionary_encode()
        cells = values.dictionary.cast(pa.string()).take(values.indices)
        rows = pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, predictions.shape[1]), cells)
        file.write("\n".join([*pc.binary_join(rows, ",").to_pylist(), ""]))
