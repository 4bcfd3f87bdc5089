"""Gives the times of all the recoveries in a log."""

from npu_async.analysis.recovery_time.incidents import IncidentReader
from npu_async.analysis.recovery_time.result import RecoveryTime


def recovery_times(reader: IncidentReader) -> list[RecoveryTime]:
    """Return the times of each recovery in the log that a reader has been fed."""
    incidents = [incident for incident in reader.incidents if incident.matters]
    if reader.run is None or not incidents:
        return []
    from npu_async.analysis.recovery_time.stages import recovery_time  # It imports torch.

    return [recovery_time(reader.run, incident) for incident in incidents]
