"""The dispatch key that marks the CPU ops of the async API's launches as the device's."""

import torch

# No backend uses this key.
LAUNCH_KEY_NAME = "TESTING_ONLY_GenericWrapper"
LAUNCH_KEY = torch._C._dispatch_key_parse(LAUNCH_KEY_NAME)


def is_in_a_launch() -> bool:
    """Return whether a launched function is running on this thread, and is not within a kernel."""
    is_included = torch._C._dispatch_tls_is_dispatch_key_included(LAUNCH_KEY)
    return is_included and not torch._C._dispatch_tls_is_dispatch_key_excluded(LAUNCH_KEY)


def without_rules() -> torch._C._ExcludeDispatchKeyGuard:
    """Return a context in which this key has no effect, for the emulator's own ops."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(LAUNCH_KEY))
