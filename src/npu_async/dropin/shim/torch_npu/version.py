"""The version of the emulated torch_npu, which follows the installed torch's."""

import torch

from npu_async.dropin.machine import torch_npu_version

__version__ = torch_npu_version()
git_version = torch.version.git_version
