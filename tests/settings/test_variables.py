"""The table of variables: how each is read, refused, noted and documented."""

import re
from collections import Counter

import pytest
import variable_reference
from support import ROOT, SECOND, one_all_reduce

from npu_async.cli.sweep.on_ray import program_variables, trial_environment
from npu_async.settings.chips import find_chip
from npu_async.settings.environment import ErrorMode, read_settings
from npu_async.settings.variables.reading import notes_on, read_variables
from npu_async.settings.variables.row import Reader, Use
from npu_async.settings.variables.table import TABLE, rows_by_name


@pytest.mark.parametrize(
    ("name", "text", "field", "value"),
    [
        ("ASCEND_LAUNCH_BLOCKING", "true", "launch_blocking", False),
        ("ASCEND_LAUNCH_BLOCKING", "2", "launch_blocking", True),
        ("TORCH_HCCL_ZERO_COPY", " 1x", "zero_copy", True),
        ("TORCH_NPU_FALLBACK_CPU_DISABLE", "-1", "allows_fallback", False),
        ("TORCH_HCCL_STATUS_SAVE_ENABLE", "yes", "status_folder", None),
        ("INF_NAN_MODE_ENABLE", "", "inf_nan", (False, False)),
        ("TASK_QUEUE_ENABLE", "on", "task_queue", False),
        ("TORCH_HCCL_ASYNC_ERROR_HANDLING", "true", "error_mode", ErrorMode.NO_HANDLING),
        ("HCCL_ASYNC_ERROR_HANDLING", "2", "error_mode", ErrorMode.CLEAN_UP_ONLY),
        ("TORCH_HCCL_BLOCKING_WAIT", "True", "blocking_wait", True),
        ("TORCH_HCCL_TRACE_BUFFER_SIZE", "20k", "trace_buffer_size", 20),
        ("STREAMS_PER_DEVICE", "08", "streams_per_pool", 8),
        ("HCCL_EVENT_TIMEOUT", "-5", "event_timeout", 1866 * SECOND),
        ("HCCL_CONNECT_TIMEOUT", "", "connect_timeout", 140 * SECOND),
        ("TORCH_HCCL_STATUS_SAVE_INTERVAL", "0", "status_interval", 2 * SECOND),
        (
            "NPU_ASD_CONFIG",
            "cooldown:1, enable:true",
            "silent_check",
            (0, "enable:false,cooldown:1"),
        ),
    ],
)
def test_a_value_is_read_as_upstream_reads_it(name, text, field, value):
    assert read_variables({name: text}).bad_values == ()
    assert getattr(read_settings({name: text}), field) == value


@pytest.mark.parametrize(
    ("name", "text", "reader"),
    [
        ("NPU_ASD_ENABLE", "true", Reader.IMPORT),
        ("NPU_ASD_CONFIG", "enable:1", Reader.IMPORT),
        ("TASK_QUEUE_ENABLE", "3", Reader.DEVICE),
        ("ACL_DEVICE_SYNC_TIMEOUT", "never", Reader.DEVICE),
        ("TORCH_HCCL_DESYNC_DEBUG", "2", Reader.GROUP),
        ("TORCH_HCCL_BLOCKING_WAIT", "2", Reader.C10D),
        ("TORCH_HCCL_WAIT_TIMEOUT_DUMP_MILSEC", "long", Reader.C10D),
        ("HCCL_EXEC_TIMEOUT", "-1", Reader.HCCL),
        ("HCCL_CONNECT_TIMEOUT", "300s", Reader.HCCL),
        ("HCCL_OP_EXPANSION_MODE", "aiv", Reader.HCCL),
        ("HCCL_OP_RETRY_ENABLE", "L1:1,L1:0", Reader.HCCL),
        ("HCCL_OP_RETRY_PARAMS", "HoldTime:100", Reader.HCCL),
        ("HCCL_ALGO", "level0:NA;level1:ring;", Reader.HCCL),
        ("HCCL_ALGO", "all_reduce=level0:NA;level1:ring", Reader.HCCL),
        ("HCCL_DETERMINISTIC", "1", Reader.HCCL),
        ("HCCL_USE_NEW_SELECTOR", "true", Reader.HCCL),
        ("HCCL_ALG_MULTIPLE_DIMENSION_SPLIT_RATIO", ".5", Reader.HCCL),
        ("HCCL_DFS_CONFIG", "inconsistent_check:yes", Reader.HCCL),
        ("HCCL_RDMA_RETRY_CNT", "8", Reader.HCCL),
        ("HCCL_INTRA_ROCE_ENABLE", "0", Reader.HCCL),
    ],
)
def test_a_bad_value_is_kept_for_its_reader(name, text, reader):
    [bad] = read_variables({name: text}).bad_values
    assert (bad.name, bad.reader) == (name, reader)


def test_an_older_name_is_not_read_beside_the_newer():
    env = {"TORCH_HCCL_ASYNC_ERROR_HANDLING": "3", "HCCL_ASYNC_ERROR_HANDLING": "9"}
    assert read_settings(env).error_mode is ErrorMode.SKIP_CLEAN_UP
    assert read_variables(env).bad_values == ()


def test_what_real_launch_scripts_export_is_taken():
    env = {
        "HCCL_DETERMINISTIC": "True",
        "HCCL_ALGO": "alltoall=level0:NA;level1:pipeline",
        "HCCL_INTRA_PCIE_ENABLE": "1",
        "HCCL_INTRA_ROCE_ENABLE": "0",
        "HCCL_OP_RETRY_ENABLE": "L0:0, L1:0, L2:0",
        "HCCL_OP_EXPANSION_MODE": "AICPU_TS",
        "HCCL_IF_IP": "",
        "HCCL_IF_BASE_PORT": "48890",
        "HCCL_RDMA_TC": "236",
        "HCCL_DFS_CONFIG": "connection_fault_detection_time:30,cluster_heartbeat:off",
    }
    assert read_variables(env).bad_values == ()


def test_each_variable_with_no_effect_gets_a_note_unless_it_has_its_default():
    rows = rows_by_name(Use.NONE)
    noted = [note.split()[0] for note in notes_on(dict.fromkeys(rows, "other"))]
    assert noted == sorted(rows)
    assert list(notes_on({name: row.default or "0" for name, row in rows.items()})) == []


async def test_a_cluster_logs_the_notes(run):
    env = {"HCCL_RDMA_TIMEOUT": 18, "ASCEND_LAUNCH_BLOCKING": "true", "TORCH_HCCL_ZERO_COPY": True}
    done = await run(one_all_reduce, env=env)
    assert [notice.text for notice in done.log.find("notice")] == [
        "ASCEND_LAUNCH_BLOCKING=true means 0, since torch_npu reads it as a number",
        "HCCL_RDMA_TIMEOUT has an effect on hardware, and none here",
    ]


def test_each_variable_has_one_row():
    names = Counter(name for rows in TABLE.values() for row in rows for name in row.names.split())
    assert [name for name, count in names.items() if count > 1] == []


def test_each_emulated_variable_is_read_into_the_settings():
    source = (ROOT / "src/npu_async/settings/environment.py").read_text()
    assert set(re.findall(r'"([A-Z][A-Z0-9_]+)"', source)) == set(rows_by_name(Use.CORE))


def test_the_page_shows_the_table(request):
    page = ROOT / "docs/variables.md"
    if request.config.getoption("--update-golden"):
        page.write_text(variable_reference.rewritten(page.read_text()))
    assert page.read_text() == variable_reference.rewritten(page.read_text())


def test_a_ray_node_gets_the_programs_variables_in_place_of_its_own():
    of_program = {
        "TORCH_TRANSFER_TO_NPU": "1",
        "TORCH_NPU_FALLBACK_CPU_DISABLE": "1",
        "TORCH_ACL_INIT_CONFIG_PATH": "acl.json",
        "PYTHONHASHSEED": "7",
    }
    passed_on = program_variables(of_program | {"LD_PRELOAD": "mine.so", "TOKEN": "secret"})
    of_node = {"HCCL_EXEC_TIMEOUT": "5", "RAY_ADDRESS": "auto", "PATH": "/bin"}
    assert trial_environment(of_node, passed_on) == of_program | {"PATH": "/bin"}


@pytest.mark.parametrize(("model", "cores"), [(9382, 24), (9372, 20), (9362, 20), (9363, 20)])
def test_an_a3s_cube_cores(model, cores):
    assert find_chip(f"Ascend910_{model}").cube_cores == cores
