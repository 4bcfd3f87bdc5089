"""How long a host takes for each call that is not an op. The ops' own costs are in the log."""

from npu_async.events import inputs
from npu_async.settings.limits import MICROSECOND

# A collective's is fitted to the published runs in docs/hardware.md, and the others are assumed.
# Any other call is taken to cost nothing.
HOST_COSTS: dict[type[inputs.Call], int] = {
    inputs.Collective: 300 * MICROSECOND,
    inputs.WaitWork: 10 * MICROSECOND,
    inputs.RecordEvent: 10 * MICROSECOND,
    inputs.WaitEvent: 10 * MICROSECOND,
    inputs.SynchronizeEvent: 10 * MICROSECOND,
    inputs.Synchronize: 10 * MICROSECOND,
}
