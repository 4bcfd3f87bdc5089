"""The dispatch keys that mark the CPU ops of the async API's launches as the device's.

torch has no use for either. One is above autograd, and the other just above the CPU's kernels.
"""

import torch

ABOVE_AUTOGRAD = "TESTING_ONLY_GenericWrapper"
AS_THE_DEVICE = "Vulkan"
ABOVE_AUTOGRAD_KEY = torch._C._dispatch_key_parse(ABOVE_AUTOGRAD)
DEVICE_KEY = torch._C._dispatch_key_parse(AS_THE_DEVICE)
_RULES = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    .add(ABOVE_AUTOGRAD_KEY)
    .add(DEVICE_KEY)
)


def is_in_a_launch() -> bool:
    """Return whether a launched function is running on this thread, and is not within a kernel."""
    is_included = torch._C._dispatch_tls_is_dispatch_key_included(DEVICE_KEY)
    return is_included and not torch._C._dispatch_tls_is_dispatch_key_excluded(DEVICE_KEY)


def without_rules() -> torch._C._ExcludeDispatchKeyGuard:
    """Return a context with these keys and autocast off, for what the device does not see."""
    return torch._C._ExcludeDispatchKeyGuard(_RULES)
