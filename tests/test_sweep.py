"""``binsum sweep``: its front, its workers, and how it resumes."""

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir
from itertools import count
from pathlib import Path
from unittest.mock import patch
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import binsum
from binsum.quant.exporting import export_onnx
from binsum.quant.graph.model import Model
from binsum.quant.methods.cost_aware_sweep import MIN_WEIGHT_RATIO, SweepStep, select_weight_range
from binsum.quant.settings import EFFORTS
from binsum.support.errors import BinsumError
from binsum.sweeps import points as sweep_points
from binsum.sweeps import workers
from binsum.sweeps.front import Front, SweepPoint
from binsum.sweeps.plot import HEIGHT, WIDTH
from tests.commands import edit_file, read_files, run_command
from tests.problems import BRIEF, blobs, classification, regression, waves

SWEEP = ["sweep", "model.onnx", "--data", "train.npz", "-o", "out", "--points", "3"]
TESTED = [*SWEEP, "--test", "test.npz"]
MINIMAL_BUDGET = BRIEF._replace(coarse_steps=200, candidate_steps=500, teacher_steps=0)


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    """A directory with a model, its rows, and a sweep that local processes built."""
    directory, problem = tmp_path_factory.mktemp("swept"), classification()
    with chdir(directory), patch.dict(EFFORTS, normal=MINIMAL_BUDGET):
        onnx.save(export_onnx(Model(problem.network, (6,), classifier=True)), "model.onnx")
        for name, rows in (("train", problem.rows), ("test", blobs(1000, seed=1))):
            np.savez(name, x=rows.inputs, y=rows.targets)
        outcome = run_command(*TESTED)
    assert outcome.error is None
    return directory


@pytest.fixture
def output_directory(sweep_directory, tmp_path, monkeypatch):
    """A copy of that sweep in the working directory."""
    monkeypatch.chdir(shutil.copytree(sweep_directory, tmp_path / "copy"))
    monkeypatch.setitem(EFFORTS, "normal", MINIMAL_BUDGET)
    return Path("out")


@pytest.fixture
def built_indices(monkeypatch):
    """Build points in this process in reverse order, and record their indices."""
    built_indices = []

    def run_tasks(function, shared, tasks):
        for key in reversed(tasks):
            built_indices.append(key)
            yield key, function(shared, tasks[key])

    monkeypatch.setattr(workers, "run_locally", run_tasks)
    return built_indices


def test_the_front_describes_its_build_directories(output_directory, built_indices):
    table, entries = (
        run_command(*TESTED).out,
        json.loads((output_directory / "front.json").read_text()),
    )
    assert built_indices == []
    assert len(entries) > 1
    assert entries[-1]["luts"] > 1.3 * entries[0]["luts"]
    assert entries[-1]["drop"] < 1.5
    rows = blobs(1000, seed=1)
    for entry in entries:
        build = binsum.Build.open(output_directory / entry["folder"])
        correct = binsum.predict(build, rows.inputs).astype(int) == rows.targets
        assert entry["accuracy"] == pytest.approx(100 * correct.mean())
        assert (entry["luts"], entry["luts_estimated"]) == (build.report.estimated_luts, True)
        assert f"~{entry['luts']:,}" in table


def test_a_synthesis_count_replaces_an_estimate(output_directory):
    luts = binsum.report(output_directory / "point-3").area.luts
    front = binsum.sweep("model.onnx", "train.npz", output_directory, test="test.npz", points=3)
    assert [(each.folder, each.luts) for each in front.points if not each.luts_estimated] == [
        ("point-3", luts)
    ]


def test_only_missing_and_corrupt_points_are_rebuilt_identically(output_directory, built_indices):
    before = read_files(output_directory)
    shutil.rmtree(output_directory / "point-1")
    edit_file(output_directory / "point-3" / "design.json", "{", "")
    assert "1 of the 3 points are up to date" in run_command(*TESTED).err
    assert built_indices == [2, 0]
    (output_directory / "point-3" / "design.json.edited-1").unlink()
    assert read_files(output_directory) == before


def test_an_interrupted_sweep_resumes_and_test_rows_affect_no_design(
    output_directory, built_indices
):
    before, build_point = read_files(output_directory), sweep_points._build_point

    def interrupt_second_point(*run_task):
        if len(built_indices) == 2:
            raise KeyboardInterrupt
        return build_point(*run_task)

    with patch.object(sweep_points, "_build_point", interrupt_second_point):
        assert run_command(*SWEEP).error == 130
    assert not (output_directory / "front.json").exists()
    assert all(
        binsum.Build.open(directory).list_edited_files() == []
        for directory in output_directory.glob("point-*")
    )
    assert "Held-out accuracy" in run_command(*SWEEP).out
    assert built_indices == [2, 1, 1, 0]
    after = read_files(output_directory)
    assert all(after[name] == before[name] for name in before if name.endswith(("n.json", ".v")))
    fronts = [json.loads(each["front.json"]) for each in (before, after)]
    assert [each["folder"] for each in fronts[0]] == [each["folder"] for each in fronts[1]]


def test_a_shorter_sweep_of_arrays_leaves_no_earlier_point(output_directory, built_indices):
    (output_directory / "point-3" / "notes.txt").write_text("mine")
    model, rows = Model(regression().network, (3,), classifier=False), waves(500).inputs
    for _ in range(2):
        front = binsum.sweep(model, rows, output_directory, points=2, method="round", max_drop=20)
    assert built_indices == [1, 0]
    assert read_files(output_directory / "point-3") == {"notes.txt": b"mine"}
    assert [point.accuracy for point in front.points] == [None, None]
    assert front.points[0].drop > front.points[1].drop


def test_a_rejected_design_is_omitted_from_the_front(output_directory, built_indices, monkeypatch):
    def reject_design(*_):
        raise BinsumError("It is too large.")

    monkeypatch.setattr(sweep_points, "create_build_files", reject_design)
    shutil.rmtree(output_directory / "point-1")
    outcome = run_command(*TESTED)
    assert "Point 1 is skipped. It is too large." in outcome.err
    assert "point-3" in outcome.out
    assert "point-1" not in outcome.out + (output_directory / "front.json").read_text()
    before = read_files(output_directory)
    assert "No point could be built" in run_command(*SWEEP, "--points", "2").error
    assert read_files(output_directory) == before


def test_invalid_input_is_rejected_before_any_work(output_directory, monkeypatch):
    monkeypatch.delattr(sweep_points, "create_job_context")
    before = read_files(output_directory)
    for options, message in [
        ({"points": 1}, "from 2 to 100"),
        ({"points": 3.0}, "integer"),
        ({"max_drop": 0}, "greater than 0"),
        ({"luts": 100}, "support --luts"),
        ({"method": "classical"}, "support --method classical"),
        ({"exact": True}, "support --exact"),
    ]:
        with pytest.raises(BinsumError, match=message):
            binsum.sweep("model.onnx", "train.npz", output_directory, **options)
    assert read_files(output_directory) == before
    (output_directory / "sweep.json").unlink()
    assert "front.json, front.svg" in run_command(*SWEEP).error


def test_the_tasks_of_a_dead_local_worker_are_resubmitted(tmp_path):
    def run_task(shared, payload):
        if payload == b"b" and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return shared + payload

    results = workers.run_locally(run_task, b">", {0: b"a", 1: b"b", 2: b"c"})
    assert sorted(results) == [(0, b">a"), (1, b">b"), (2, b">c")]
    with pytest.raises(BinsumError, match="died repeatedly"):
        list(workers.run_locally(lambda *_: os._exit(1), b"", {0: b""}))


def test_the_weight_range_runs_from_the_plateau_to_the_largest_drop():
    schedule = [SweepStep(2.0**power, drop) for power, drop in enumerate([0.5, 0, 0.1, 1, 2, 3, 7])]
    assert select_weight_range(schedule, 5) == pytest.approx((2, 32 * 2**0.5))


@given(st.lists(st.floats(-50, 100), min_size=1, max_size=20), st.floats(0.01, 100))
def test_the_weight_range_lies_within_any_schedule(drops, max_drop):
    schedule = [SweepStep(2.0**power, drop) for power, drop in enumerate(drops)]
    low, high = select_weight_range(schedule, max_drop)
    assert 0 < MIN_WEIGHT_RATIO * low <= high * 1.001 <= schedule[-1].cost_weight * 1.002


@given(
    st.lists(st.tuples(st.integers(0, 10**6), st.floats(-5, 100), st.floats(0, 100)), min_size=1),
    st.sampled_from(["accuracy", "R^2", "<&>"]),
)
def test_the_front_uses_held_out_drops_and_is_plotted_within_the_frame(figures, metric):
    points = tuple(
        SweepPoint(accuracy, luts, f"point-{index}", True, 90 - accuracy, "test", held_out)
        for index, (luts, held_out, accuracy) in enumerate(sorted(figures))
    )
    front = Front(Path("out"), points, "xc7", metric, 90.0)
    for point in points:
        competitors = [each for each in front.best if each.luts <= point.luts and each != point]
        assert (point in front.best) != any(
            each.held_out_drop <= point.held_out_drop for each in competitors
        )
    circles = ElementTree.fromstring(front.create_files()["front.svg"]).findall(".//{*}circle")
    xs, ys = (np.array([float(each.get(key)) for each in circles]) for key in ("cx", "cy"))
    assert 0 <= xs[0] <= xs[-1] <= WIDTH
    assert 0 <= ys.min() <= ys.max() <= HEIGHT
    assert (np.diff(ys[np.argsort([point.accuracy for point in points])]) <= 0).all()


def test_a_sweep_is_rejected_as_a_build(output_directory):
    with pytest.raises(BinsumError, match=r"sweep.* out/point-1"):
        binsum.verify(output_directory)


def test_rounding_has_a_front_too(output_directory):
    assert run_command(*TESTED, "--method", "round").error is None
    assert binsum.Build.open(output_directory / "point-1").report.method == "round"


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Cluster:
    """Dask processes that share no working, home, temporary or cache directory."""

    def __init__(self, stack, directory):
        from distributed import Client

        self.stack, self.homes = stack, (directory / f"home-{number}" for number in count())
        scheduler_file = directory / "card.json"
        self.scheduler = self.start_process(
            "scheduler", "--port=0", "--scheduler-file", scheduler_file
        )
        self.address = json.loads(
            wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text())
        )["address"]
        self.client = stack.enter_context(Client(self.address, set_as_default=False))

    def start_process(self, *arguments):
        (home := next(self.homes)).mkdir()
        local = ("--no-dashboard", "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0")
        process = subprocess.Popen(
            [sys.executable, "-m", "dask", *arguments, *local],
            cwd=home,
            env=os.environ | dict.fromkeys(("HOME", "TMPDIR", "BINSUM_CACHE"), str(home)),
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def add_worker(self, *options):
        before = len(self.client.nthreads())
        process = self.start_process("worker", self.address, "--no-nanny", *options)
        self.client.wait_for_workers(before + 1, timeout=300)
        return process


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path)


KILL_ON_FIRST_POINT = """
import os, signal
from distributed import WorkerPlugin

class KillWorker(WorkerPlugin):
    def transition(self, key, start, finish, **_):
        if finish == "executing" and "build_point" in key:
            os.kill(os.getpid(), signal.SIGKILL)

async def dask_setup(worker):
    await worker.plugin_add(KillWorker())
"""


@pytest.mark.heavy
def test_a_cluster_that_loses_a_worker_makes_the_same_files(output_directory, cluster):
    before = read_files(output_directory)
    shutil.rmtree(output_directory)
    failing_worker = cluster.add_worker("--nthreads=1", "--preload", KILL_ON_FIRST_POINT)
    cluster.add_worker("--nthreads=1")
    assert run_command(*TESTED, "--scheduler", cluster.address).error is None
    assert failing_worker.wait(60) == -signal.SIGKILL
    assert read_files(output_directory) == before


@pytest.mark.heavy
def test_every_worker_gets_one_task_whatever_its_threads_and_even_if_it_joins_late(
    cluster, tmp_path
):
    def run_task(_, payload):
        """Ends only when three tasks have begun."""
        (tmp_path / f"begun-{payload.hex()}").touch()
        for _ in range(6000):
            if len(list(tmp_path.glob("begun-*"))) == 3:
                break
            time.sleep(0.01)
        return os.getpid()

    processes = [cluster.add_worker("--nthreads=4") for _ in range(2)]
    tasks = {key: bytes([key]) for key in range(3)}
    with ThreadPoolExecutor() as pool, workers.open_workers(cluster.address) as run_tasks:
        results = pool.submit(dict, run_tasks(run_task, bytes(10**6), tasks))
        wait_until(lambda: results.done() or any(tmp_path.glob("begun-*")))
        processes.append(cluster.add_worker("--nthreads=4"))
        assert sorted(results.result().values()) == sorted(each.pid for each in processes)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("killed_process", "message"),
    [("scheduler", "scheduler no longer responds"), ("last worker", "Check that it has workers")],
)
def test_a_failed_cluster_gives_one_error_message(
    cluster, monkeypatch, caplog, killed_process, message
):
    monkeypatch.setattr(logging.getLogger("distributed.client"), "handlers", [caplog.handler])
    monkeypatch.setattr(workers, "WORKER_TIMEOUT", 1)
    worker = cluster.add_worker("--nthreads=1")
    cluster.client.close()
    pid = (cluster.scheduler if killed_process == "scheduler" else worker).pid

    def run_task(*_):
        os.kill(pid, signal.SIGKILL)
        time.sleep(600)

    with (
        pytest.raises(BinsumError, match=message),
        workers.open_workers(cluster.address) as run_tasks,
    ):
        dict(run_tasks(run_task, b"", {0: b""}))
    assert "Traceback" not in caplog.text


@pytest.mark.heavy
def test_an_absent_scheduler_is_named_before_any_work(output_directory, monkeypatch):
    monkeypatch.delattr(sweep_points, "create_job_context")
    monkeypatch.setattr(workers, "CONNECT_TIMEOUT", 1)
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unconnected.getsockname()[1]}"
        assert f"No Dask scheduler responds at '{address}'" in (
            run_command(*SWEEP, "--scheduler", address).error
        )


@pytest.mark.heavy
@pytest.mark.parametrize("termination", ["Ctrl-C", "kill"])
def test_a_terminated_sweep_leaves_no_worker_and_resumes(output_directory, termination):
    arguments = [*SWEEP, "--effort", "low", "--points", "4", "-o", "ended"]
    with subprocess.Popen(
        [Path(sys.executable).with_name("binsum"), *arguments],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # With a core for each point, all could be done by the time that the first one is.
        env=os.environ | {"LOKY_MAX_CPU_COUNT": "2"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stderr if "Finished" in line)
        if termination == "kill":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        # The workers share this pipe, so it closes only when they are gone too.
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode in (130, -signal.SIGKILL)
    outcome = run_command(*arguments)
    assert "of the 4 points are up to date" in outcome.err
    assert outcome.error is None
