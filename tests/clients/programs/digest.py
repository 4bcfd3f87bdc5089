import hashlib
import os

import torch


def print_digest(tensors):
    """Print a hash of the tensors in one write, so that ranks' lines do not mix."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    os.write(1, f"\nweights {os.environ.get('RANK', 0)} {digest.hexdigest()}\n".encode())
