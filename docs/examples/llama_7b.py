"""Trains a decoder of Llama 2 7B's size on random tokens, with FSDP2, bfloat16 and AdamW.

npu-async plan --nproc 8 docs/examples/llama_7b.py
npu-async plan --nproc 8 docs/examples/llama_7b.py --batch-size 4
npu-async plan --nproc 8 docs/examples/llama_7b.py --batch-size 4 --recompute
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import torch_npu

VOCABULARY, WIDTH, HIDDEN, HEADS = 32_000, 4096, 11_008, 32
HEAD_WIDTH = WIDTH // HEADS


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(WIDTH))

    def forward(self, x):
        return torch_npu.npu_rms_norm(x, self.weight)[0]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_WIDTH)).unbind(2)
        query = torch_npu.npu_rotary_mul(query, cos, sin)
        key = torch_npu.npu_rotary_mul(key, cos, sin)
        by_head = (tensor.transpose(1, 2) for tensor in (query, key, value))
        attended = F.scaled_dot_product_attention(*by_head, is_causal=True)
        return self.out(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_and_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down(torch_npu.npu_swiglu(self.gate_and_up(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(), Attention()
        self.feed_forward_norm, self.feed_forward = RMSNorm(), FeedForward()

    def forward(self, x, cos, sin):
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.feed_forward(self.feed_forward_norm(x))


class Decoder(nn.Module):
    def __init__(self, layers, recomputes):
        super().__init__()
        self.recomputes = recomputes
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.norm = RMSNorm()
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        cos, sin = rotations(tokens.shape[1], like=x)
        for layer in self.layers:
            if self.recomputes:
                x = checkpoint(layer, x, cos, sin, use_reentrant=False)
            else:
                x = layer(x, cos, sin)
        return self.head(self.norm(x))


def rotations(length, like):
    """Return the cosines and sines of the rotary embedding, for every position."""
    frequencies = 10_000 ** -(torch.arange(0, HEAD_WIDTH, 2, device=like.device) / HEAD_WIDTH)
    angles = torch.outer(torch.arange(length, device=like.device), frequencies)
    angles = torch.cat((angles, angles), dim=-1).view(1, length, 1, HEAD_WIDTH)
    return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


def sharded_decoder(layers, recomputes):
    """Build the model with no memory, shard it, and only then give each rank's shards values."""
    with torch.device("meta"):
        model = Decoder(layers, recomputes)
    mesh = init_device_mesh("npu", (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    model.to_empty(device="npu")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.to_local().normal_(std=0.02)
            else:
                parameter.to_local().fill_(1)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch-size", type=int, default=1, help="sequences on each rank")
    parser.add_argument("--sequence-length", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--recompute", action="store_true", help="keep only each layer's input")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()

    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    model = sharded_decoder(options.layers, options.recompute)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, foreach=False)
    shape = (options.batch_size, options.sequence_length + 1)
    for step in range(1, options.steps + 1):
        tokens = torch.randint(VOCABULARY, shape, device="npu")
        logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
