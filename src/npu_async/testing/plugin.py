"""The pytest plugin. Until a test uses it, it imports no torch and changes nothing."""

import itertools
import os
import re
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from packaging.version import Version

from npu_async.analysis.explain import explain
from npu_async.engine.loop import new_event_loop
from npu_async.errors import InputError
from npu_async.events.log import EventLog
from npu_async.testing import golden
from npu_async.testing.scripts import ScriptResult, run_script

if TYPE_CHECKING:
    from npu_async.api.cluster import Cluster

try:
    import pytest_asyncio

    _HAS_LOOP_FACTORIES = Version(pytest_asyncio.__version__).release >= (1, 4)
except ImportError:
    _HAS_LOOP_FACTORIES = False

_LOGS = pytest.StashKey[list[Callable[[], Any]]]()
_UPDATE = "--npu-update-golden"


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "rewrite the logs that npu_golden compares with"
    parser.getgroup("npu_async").addoption(_UPDATE, action="store_true", help=text)


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "npu_async(**options): run on virtual time; npu_cluster takes the options",
        "npu_fault(*specs): faults for npu_cluster and npu_script",
    ):
        config.addinivalue_line("markers", marker)


def _wants_virtual_time(item: pytest.Item) -> bool:
    is_marked = item.get_closest_marker("npu_async") is not None
    return is_marked or "npu_cluster" in getattr(item, "fixturenames", ())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Fail a test whose markers could have no effect."""
    if _wants_virtual_time(item) and not _HAS_LOOP_FACTORIES:
        pytest.fail("virtual time needs pytest-asyncio 1.4 or newer", pytrace=False)
    if _faults(item) and not {"npu_cluster", "npu_script"} & set(getattr(item, "fixturenames", ())):
        pytest.fail("npu_fault needs the fixture npu_cluster or npu_script", pytrace=False)


class _VirtualTime:
    """A plugin that gives pytest-asyncio the virtual loop."""

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_asyncio_loop_factories(self) -> dict[str, Any]:
        return {"virtual": new_event_loop}


# Old-style wrappers, as every pytest in the environment loads this module, however old.
@pytest.hookimpl(hookwrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, Any, None]:
    """Put a test on virtual time if it asks for that.

    pytest-asyncio asks a registered hook about every test, so ours is there only briefly.
    """
    if not _wants_virtual_time(metafunc.definition):
        yield
        return
    manager, hook = metafunc.config.pluginmanager, _VirtualTime()
    manager.register(hook)
    yield
    manager.unregister(hook)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Add the explanation of each of a failed test's logs to its report."""
    report = (yield).get_result()
    for read_log in item.stash.get(_LOGS, ()) if report.failed else ():
        try:
            text = str(explain(read_log()))
        except InputError as error:
            text = str(error)
        report.sections.append(("npu-async explain", text))


def _faults(item: pytest.Item) -> list[Any]:
    """Return the specs of a test's npu_fault markers."""
    return [spec for marker in item.iter_markers("npu_fault") for spec in marker.args]


if _HAS_LOOP_FACTORIES:

    @pytest_asyncio.fixture(loop_scope="function")
    async def npu_cluster(request: pytest.FixtureRequest) -> AsyncIterator["Cluster"]:
        """Give an open cluster on virtual time, as the npu_async and npu_fault markers say."""
        from npu_async import Cluster

        options: dict[str, Any] = {}
        for marker in reversed(list(request.node.iter_markers("npu_async"))):
            if marker.args:
                raise TypeError("npu_async takes Cluster's arguments by name, as in ranks=4")
            options |= marker.kwargs
        options["faults"] = [*options.get("faults", ()), *_faults(request.node)]
        async with Cluster(**options) as cluster:
            request.node.stash.setdefault(_LOGS, []).append(lambda: cluster.log)
            ends = cluster.subscribe("run.end")
            yield cluster
        with ends:
            unfired = ends.receive_nowait().unfired
        if unfired:
            pytest.fail(f"faults that never fired: {'; '.join(unfired)}", pytrace=False)


@pytest.fixture
def npu_script(request: pytest.FixtureRequest, tmp_path: Path) -> Callable[..., ScriptResult]:
    """Run a script with `npu-async run`. Other keywords are options, as in max_restarts=1."""
    numbers = itertools.count(1)

    def run(
        script: str | os.PathLike[str],
        *args: object,
        faults: Iterable[object] | None = None,
        env: Mapping[str, str] | None = None,
        **options: object,
    ) -> ScriptResult:
        specs = _faults(request.node) if faults is None else faults
        words = [f"--fault={spec}" for spec in ([specs] if isinstance(specs, str) else specs)]
        for name, value in ({"timeout": 300} | options).items():
            flag = f"--{name.replace('_', '-')}"
            if value is not None and value is not False:
                words.append(flag if value is True else f"{flag}={value}")
        log = tmp_path / f"npu-run-{next(numbers)}.jsonl"
        result = run_script([*words, script, *args], log, {**os.environ, **(env or {})})
        request.node.stash.setdefault(_LOGS, []).append(lambda: log)
        request.node.add_report_section("call", "npu-async run", result.stdout + result.stderr)
        return result

    return run


@pytest.fixture
def npu_golden(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Compare a log with golden/<test>.jsonl beside the test's file, and replay that."""

    def check(log: EventLog, name: str | None = None) -> None:
        __tracebackhide__ = True
        stem = name or request.node.nodeid.rpartition("/")[2].replace(".py::", "::", 1)
        path = request.path.parent / "golden" / f"{re.sub(r'[^0-9A-Za-z_.=-]+', '-', stem)}.jsonl"
        if request.config.getoption(_UPDATE):
            golden.write(log, path)
        elif not path.exists():
            pytest.fail(f"there is no golden log {path}; write it with {_UPDATE}")
        elif (problem := golden.difference(log, path)) is not None:
            pytest.fail(f"{path}: {problem}\nIf that is intended, use {_UPDATE}.")

    return check
