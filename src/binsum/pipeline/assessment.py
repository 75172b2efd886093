"""The report of a new build: its structure, its measured accuracy and its baselines."""

from binsum.file_store import Files
from binsum.hdl.layout import Engine
from binsum.hdl.schedule import Schedule
from binsum.pipeline.comparison import create_baselines
from binsum.pipeline.fidelity import measure_fidelity
from binsum.pipeline.job import Job, get_method
from binsum.pipeline.metrics import compute_details, measure_accuracy
from binsum.quant.candidate import AccuracyGoal, Candidate, Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.evaluation.evaluator import Evaluator, predict_outputs
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.images import detect_image_layout
from binsum.quant.methods.students import predict_student_outputs
from binsum.reports import baselines
from binsum.reports.hardware_summary import build_hardware_report
from binsum.reports.report import render_report_files
from binsum.reports.schema import BASELINES_FILE, Accuracy, ImageLayout
from binsum.support.progress import show_progress


def create_report_files(
    job: Job,
    context: QuantizationContext,
    candidate: Candidate,
    goal: Goal | None,
    engine: Engine,
    schedule: Schedule,
) -> Files:
    """Return the report, its HTML page and, unless the method is lossless, the baseline designs."""
    design, options = candidate.design, job.options
    report = build_hardware_report(
        design,
        engine,
        schedule,
        module=job.module_name,
        method=candidate.method,
        board=options.board,
        notes=job.problem.notes + candidate.notes + _describe_failures(candidate, goal),
        input_shape=job.problem.input_shape,
        layer_names=candidate.layer_names,
    )
    evaluators: dict[str, Evaluator] = {}
    if context.data.validation:
        evaluators["held_out"] = context.validation_evaluator
    if job.test:
        evaluators["test"] = context.create_evaluator(job.test)
    with show_progress("Evaluating the design"):
        outputs = {
            key: predict_outputs(design, each.rows.inputs) for key, each in evaluators.items()
        }
        fields = _evaluate_candidate(
            context, candidate, evaluators, outputs, save_rows=options.save_rows
        )
    image = report.image
    if (
        context.data.training
        and not image
        and (shape := detect_image_layout(context.calibration_inputs))
    ):
        image = ImageLayout(**shape._asdict())
    fields |= {"image": image, "teacher": candidate.teacher}
    files: dict[str, str | bytes] = {}
    if not get_method(options).is_lossless:
        accuracy = fields[key := "test" if job.test else "held_out"]
        assert isinstance(accuracy, Accuracy)
        with show_progress("Comparing with the float model on perturbed rows"):
            fields |= measure_fidelity(context, candidate, evaluators[key], outputs[key])
        with show_progress("Creating the report's baselines"):
            fields["baselines"], designs = create_baselines(
                context, candidate, evaluators.get("test"), accuracy.drop, schedule.family
            )
        fields["max_drop"] = options.effective_max_drop if options.luts is None else None
        fields["max_disagreement"] = options.max_disagreement
        files[BASELINES_FILE] = baselines.serialize_designs(designs)
    with show_progress("Writing the report"):
        report = report.model_copy(update=fields)
        files.update(render_report_files(report, design, engine.interface(job.module_name)))
    return files


def _describe_failures(candidate: Candidate, goal: Goal | None) -> tuple[str, ...]:
    """A design for a LUT budget or of a sweep can keep another property only at a higher drop."""
    fidelity = candidate.fidelity
    if isinstance(goal, AccuracyGoal) or not (failures := fidelity.list_failures()):
        return ()
    return (
        f"The design passes the acceptance tests of --max-drop {fidelity.effective_drop:.1f} only, "
        f"because of its {' and '.join(failures)}.",
    )


def _evaluate_candidate(
    context: QuantizationContext,
    candidate: Candidate,
    evaluators: dict[str, Evaluator],
    outputs: dict[str, Floats],
    *,
    save_rows: bool,
) -> dict[str, object]:
    """Return report fields: an accuracy under each evaluator's key, and the last one's details."""
    design, pruned = candidate.design, candidate.pruned_student
    fields: dict[str, object] = {}
    for key, evaluator in evaluators.items():
        inputs = evaluator.rows.inputs
        pruned_outputs = (
            None if pruned is None else predict_student_outputs(context, pruned, inputs)
        )
        estimate = candidate.drop if key == "held_out" else None
        fields[key] = measure_accuracy(evaluator, outputs[key], pruned_outputs, estimate)
    if evaluators:
        fields |= compute_details(evaluator, outputs[key], design.output.names, save_rows=save_rows)
    return fields
