"""Says whether a job fits its devices, from the events of its run under `npu-async plan`."""
