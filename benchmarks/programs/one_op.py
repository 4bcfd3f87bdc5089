"""Runs one op on the device."""

import torch

assert (torch.ones(1, device="npu") + 1).item() == 2
