"""The npu-async command."""
