"""The last good build survives whatever happens to a later one."""

import errno
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from multiprocessing import get_context

import pytest

from binsum.build_directory import (
    DESIGN_FILE,
    INTERFACE_FILE,
    Build,
    BuildManifest,
    create_build,
    is_intact,
)
from binsum.hdl.interface import Interface, make_input_port
from binsum.hdl.schedule import Schedule
from binsum.options import Options
from binsum.request_cache import compute_file_key, compute_request_key, copy_cached_build
from binsum.support.errors import BinsumError
from tests.commands import edit_file, read_files, run_command
from tests.strategies import make_linear_design, set_ranges

DISK_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


@cache
def create_files(weight):
    design, name = make_linear_design([[weight]]), f"net{weight}"
    return {
        DESIGN_FILE: design.to_json(),
        INTERFACE_FILE: Interface.from_design(design, module=name, latency=0).to_json(),
        f"{name}.v": f"// {name}\n" * 1000,
    }


def create_test_build(directory, weight):
    return create_build(directory, BuildManifest(schedule=Schedule()), create_files(weight))


def run_in_child(function, *arguments):
    child = get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join()
    return child.exitcode


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_interrupt():
    raise KeyboardInterrupt


def raise_disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def create_with_fault(directory, fault, step_index):
    """Exits with 0 only if the commit finished before step ``step_index``."""
    steps = count()
    sys.addaudithook(
        lambda event, _: event in DISK_EVENTS and next(steps) == step_index and fault()
    )
    try:
        create_test_build(directory, 2)
    except KeyboardInterrupt, BinsumError:
        os._exit(1)
    os._exit(next(steps) > step_index)


@pytest.mark.parametrize("fault", [kill_process, raise_interrupt, raise_disk_full])
def test_a_fault_at_any_step_leaves_the_old_build_or_the_new(tmp_path, fault):
    states = [
        read_files(create_test_build(tmp_path / f"complete{weight}", weight).path)
        for weight in (1, 2)
    ]
    observed_states = []
    for step_index in count():
        directory = create_test_build(tmp_path / str(step_index), 1).path
        if run_in_child(create_with_fault, directory, fault, step_index) == 0:
            break
        assert Build.open(directory).list_edited_files() == []
        visible = {name: data for name, data in read_files(directory).items() if name[0] != "."}
        observed_states.append(states.index(visible))
        assert read_files(create_test_build(directory, 2).path) == states[1]
    assert set(observed_states) == {0, 1}


def test_a_write_that_runs_out_of_space_is_named_and_leaves_nothing(tmp_path):
    before = read_files(create_test_build(tmp_path, 1).path)

    def create_with_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        try:
            create_test_build(tmp_path, 2)
        except BinsumError as error:
            os._exit(f"Cannot write into {tmp_path}: File too large" not in str(error))
        os._exit(1)

    assert run_in_child(create_with_size_limit) == 0
    assert read_files(tmp_path) == before


def test_commands_on_one_directory_are_serialized(tmp_path):
    def rebuild_repeatedly(weight):
        for _ in range(5):
            assert create_test_build(tmp_path, weight).interface.module == f"net{weight}"
            build = Build.open(tmp_path)
            assert build.interface.module == f"net{build.design.evaluate([[1]])[0, 0]}"

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(rebuild_repeatedly, (1, 2, 3)))
    assert is_intact(tmp_path)
    assert len(read_files(tmp_path)) == 4


def test_results_for_a_replaced_build_are_rejected(tmp_path):
    old = create_test_build(tmp_path, 1)
    create_test_build(tmp_path, 2)
    for action in (lambda: old.add_files({"report.json": "{}"}), old.check_current):
        with pytest.raises(BinsumError, match="recompiled"):
            action()
    assert not (tmp_path / "report.json").exists()


def test_files_of_the_user_are_never_lost(tmp_path):
    create_test_build(tmp_path, 1)
    (tmp_path / "net2.v").symlink_to("nowhere")
    with pytest.raises(BinsumError, match=r"contains net2\.v"):
        create_test_build(tmp_path, 2)
    for text in ("first", "second"):
        (tmp_path / "net1.v").write_text(text)
        create_test_build(tmp_path, 1)
    (tmp_path / "net1.v").write_text("third")
    create_test_build(tmp_path, 3)
    backups = [(tmp_path / f"net1.v{end}").read_text() for end in (".edited-1", ".edited-2", "")]
    assert backups == ["first", "second", "third"]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (DESIGN_FILE, '"format":1', '"format":3', "reads formats up to 2. Upgrade binsum"),
        (DESIGN_FILE, '"format":1', '"format":"one"', "design.json is damaged at format"),
        (DESIGN_FILE, "{", "", "design.json is damaged"),
        (INTERFACE_FILE, '"net1"', '"../net1"', "interface.json is damaged at module"),
        ("build.json", '"net1.v"', '"../net1.v"', "build.json is damaged at files"),
        ("build.json", '"xc7"', '"xc9"', "build.json is damaged"),
    ],
)
def test_every_command_rejects_a_damaged_or_newer_file(tmp_path, name, old, new, message):
    edit_file(create_test_build(tmp_path, 1).path / name, old, new)
    for arguments in (["verify"], ["report"], ["predict", "--data", "rows.csv"]):
        assert message in run_command(*arguments, tmp_path).error


def test_a_manifest_is_format_2_only_if_its_pinned_port_has_ranges():
    plain = make_linear_design([[1]])
    for design, expected in ((plain, 1), (set_ranges(plain, (0, 19)), 2)):
        assert BuildManifest(schedule=Schedule(input=make_input_port(design))).format == expected


def test_a_directory_without_a_build_is_named_and_not_created(tmp_path):
    assert "build.json" in run_command("verify", tmp_path / "absent").error
    assert not list(tmp_path.iterdir())


def test_a_request_key_depends_on_every_input(tmp_path):
    paths = model, data, other, interface = [tmp_path / name for name in ("m", "d", "e", "p.json")]
    for path in paths:
        path.write_text("same")

    def compute_key(rows=(data, None), **options):
        return compute_request_key(model, rows, Options(input_format=interface, **options))

    keys = [
        compute_key(),
        compute_key(seed=1),
        compute_key((None, data)),
        compute_key((other, None)),
        compute_key(input_mean=[0.5]),
    ]
    assert compute_key() == keys[0]
    for path in (model, data, interface):
        path.write_text("changed")
        keys.append(compute_key())
    assert len(set(keys)) == len(keys)
    assert compute_key(([[1, 2]], None)) is compute_key((tmp_path / "absent", None)) is None


def test_standard_input_is_not_keyed_by_a_file_named_dash(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-").write_text("1,2")
    assert compute_file_key("-") is None
    assert compute_file_key(tmp_path / "-") is not None


def test_a_model_with_weights_in_a_second_file_is_always_read(tmp_path):
    import onnx

    tensor = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, [1], bytes(4), raw=True)
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [tensor]))
    for external in (False, True):
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, size_threshold=0)
        assert (compute_request_key(tmp_path / "m.onnx", [], Options()) is None) == external


def test_only_an_intact_build_of_an_unchanged_request_is_a_cache_hit(tmp_path, monkeypatch):
    monkeypatch.setenv("BINSUM_CACHE", str(tmp_path))
    created, keys = [], iter("ab" + "bb" + "b" + "aa" + "bb")

    def create_entry():
        created.append(create_test_build(tmp_path / "created", 1))
        return created[-1].path

    def count_creations():
        assert (
            copy_cached_build(tmp_path / "out", keys.__next__, create_entry).list_edited_files()
            == []
        )
        return len(created)

    assert [count_creations() for _ in range(4)] == [1, 2, 2, 3]
    (tmp_path / "created" / "net1.v").write_text("")
    assert count_creations() == 4
