"""Gives each episode its finding: the root cause, the timer that fired and what followed."""

from dataclasses import replace

from npu_async import errors
from npu_async.analysis.explain.episodes import Episode, Sign, is_link_error
from npu_async.analysis.explain.history import History
from npu_async.analysis.explain.mismatch import mismatch
from npu_async.analysis.explain.ranks import Process, at
from npu_async.analysis.explain.recovery import call_name
from npu_async.analysis.explain.result import (
    Finding,
    Step,
    Verdict,
    common_words,
    distinct,
    first_words,
)
from npu_async.analysis.explain.stalls import stall_finding
from npu_async.analysis.explain.timers import timer_of
from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.events.ranks import ranks_named

_MAX_STEPS = 64
_OWN_DEVICE = (
    "call torch.npu.set_device with the local rank, or give each rank an "
    "ASCEND_RT_VISIBLE_DEVICES of its own"
)


def finding_of(episode: Episode, history: History) -> Finding:
    """Return an episode's root cause, with the timer that fired and what followed."""
    finding = _root_cause(episode, history)
    first = next(iter(episode.timeouts.values()), None)
    timer = timer_of(first.process, first.event) if first else None
    return replace(finding, timer=timer, chain=_chain(episode, finding.t_ns))


def exception_details(event: Event, source: str | None, history: History) -> list[str]:
    """Return an exception's line and its process's last notices, which may name the reason."""
    if event.rank is None:
        # A process that has no rank gives its notices under the one that it would have had.
        noted = {rank for ranks in history.notices.values() for rank in ranks}
        own = noted - history.end.processes.keys()
    else:
        own = {event.rank}
    notices = [
        text
        for text, ranks in history.notices.items()
        if any(ranks[rank] < event.seq for rank in own & ranks.keys())
    ]
    return [f"raised{at(source)}", *notices[-2:]] if source else notices[-2:]


def gap_finding(gap: str, t_ns: int, source: str | None) -> Finding:
    """Return the finding for something that the emulator lacks. No rank is to blame for that."""
    text = f"the program needs {gap}{at(source)}, which npu_async lacks"
    details = ["this is a gap of the emulator's, and says nothing of the program on hardware"]
    return Finding("not-emulated", [], t_ns, text, details, sources=distinct([source]))


def _root_cause(episode: Episode, history: History) -> Finding:
    """Say what an episode's first sign shows, and who is to blame for it."""
    sign = episode.sign
    event, process, rank = sign.event, sign.process, sign.event.rank or 0
    if episode.signal:
        text = f"rank {rank} was ended by signal {episode.signal}, from outside the job"
        return Finding("dead", [rank], event.t_ns, text)
    if sign.graph is not None:
        return stall_finding(episode, sign.graph, history.moved_on)
    match event:
        case inputs.ProgramEnd(gap=str(gap)) | derived.FailedEarly(gap=str(gap)):
            return gap_finding(gap, event.t_ns, event.source)
        case inputs.RunAbort():
            return Finding("error", [], event.t_ns, first_words(event.reason))
        case derived.FailedEarly(error=error, source=source):
            what = f"raised {first_words(error)}" if error else f"exited with status {event.status}"
            text = f"rank {rank} {what} before it used a device"
            details = exception_details(event, source, history)
            return Finding("error", [rank], event.t_ns, text, details, sources=distinct([source]))
        case derived.HostRaised(holder=holder):
            text = f"rank {holder} uses the same device as another of its group"
            return Finding("error", [holder or 0], event.t_ns, text, [_OWN_DEVICE])
    assert process is not None
    match event:
        case inputs.ProgramEnd(error=str(error), source=source):
            finding = _of_one_rank("error", process, event, f"raised {first_words(error)}")
            details = exception_details(event, source, history)
            return replace(finding, details=details, sources=distinct([source]))
        case inputs.ControlCall():
            text = f"never returned from {call_name(event)}{at(event.source)}"
            return _of_one_rank("device-fault", process, event, text)
        case derived.CommMismatch() if found := mismatch(sign.job, process, event.group):
            return found
        case derived.RankDied(reason="killed"):
            return _of_one_rank("dead", process, event, "was killed")
        case derived.RankDied():
            return _loss_finding(sign, process)
    return _fault_finding(episode, process)


def _of_one_rank(verdict: Verdict, process: Process, event: Event, text: str) -> Finding:
    """Return a finding that blames one process, and names the op that it was in."""
    finding = Finding(verdict, [process.rank], event.t_ns, f"rank {process.rank} {text}")
    if (op := process.current) is None:
        return finding
    return replace(
        finding,
        details=[f"it was in {op.title()}"],
        group=op.call.group,
        sequence_number=op.number,
        sources=distinct([op.call.source]),
    )


def _fault_finding(episode: Episode, process: Process) -> Finding:
    """Return the finding for an error of a device or of a link."""
    event = episode.sign.event
    finding = _of_one_rank("device-fault", process, event, _fault_words(event))
    if isinstance(event, derived.DeviceFailed) and (call := process.recovery.in_progress):
        finding = replace(finding, details=[f"it was in {call_name(call)}{at(call.source)}"])
    if not is_link_error(event):
        return finding
    culprits = sorted(rank for rank, stage in episode.sequels if stage == "link")
    text = f"{ranks_named(culprits)} {_fault_words(event)}"
    return replace(finding, verdict="link-fault", culprits=culprits, summary=text)


def _fault_words(event: Event) -> str:
    """Say what a rank had, as the rest of a sentence that begins with the rank."""
    if isinstance(event, derived.DeviceFailed):
        text = event.text.partition(" reason=")[0].rstrip(".")
        if event.code in errors.TAGGED:  # a tag is a name, and any other text is a sentence
            return f"had {text} (error {event.code})"
        if event.code == errors.VECTOR_CORE.number:
            what = "address" if event.reason == "bad-address" else "index"
            return f"used a bad {what}, and had the device error {event.code}: {text}"
        return f"had the device error {event.code}: {text}"
    assert isinstance(event, derived.CommAsyncError | derived.CommPollFailed)
    return f"had the asynchronous HCCL error {event.code} on group {event.group}"


def _loss_finding(sign: Sign, process: Process) -> Finding:
    """Return the finding for a process that vanished, which a launcher may have ended."""
    if failed := sign.job.failed_exit:
        return _of_one_rank("error", failed, sign.event, f"exited with status {failed.exit_status}")
    finding = _of_one_rank("dead", process, sign.event, "ended without a word, as on a signal")
    details = list(finding.details)
    if returned := [other.rank for other in sign.job.returned]:
        text = "had exited before; if that was a failure, the launcher ended the rest"
        details.append(f"{ranks_named(returned)} {text}")
    if unseen := process.unseen_partners(sign.job.processes):
        text = "had not used a device; if one had failed, the launcher ended the rest"
        details.append(f"{ranks_named(unseen)} {text}")
    return replace(finding, details=details)


def _chain(episode: Episode, cause_ns: int) -> list[Step]:
    """Return what followed an episode's cause, with one step for all ranks that did the same."""
    latencies: dict[str, dict[int, int]] = {}
    for (rank, stage), event in episode.sequels.items():
        what = None if stage in ("link", "exit") else _step_words(event)
        if what and (what in latencies or len(latencies) < _MAX_STEPS or stage == "resumed"):
            latencies.setdefault(what, {})[rank] = event.t_ns - cause_ns
    return [Step(what, by_rank) for what, by_rank in latencies.items()]


def _step_words(event: Event) -> str:
    """Say what an event of the chain was."""
    match event:
        case derived.DeviceFailed():
            return f"the device gave up waiting (error {event.code})"
        case derived.WatchdogTimeout():
            return "the watchdog timed out"
        case derived.HostRaised():
            return f"{event.call} raised {common_words(event.error)}"
        case derived.RankDied():
            return f"died ({event.reason})"
        case derived.DeviceStopped():
            return "stopped"
        case derived.DeviceRestarted():
            return "restarted"
    return "completed a collective again"
