"""Writes two tiny random models with a byte-level tokenizer, and sums to learn."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}


def make_tokenizer():
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *SPECIAL]
    return transformers.Qwen2Tokenizer(
        vocab={symbol: index for index, symbol in enumerate(symbols)},
        merges=[],
        eos_token=SPECIAL[2],
        pad_token=SPECIAL[0],
        additional_special_tokens=SPECIAL[1:],
    )


def write_models():
    configs = {
        "dense": transformers.Qwen3Config(**SIZES),
        "moe": transformers.Qwen3MoeConfig(**SIZES, **EXPERTS, norm_topk_prob=True),
    }
    for name, config in configs.items():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(name)
        make_tokenizer().save_pretrained(name)


def write_data():
    pairs = [(a, b) for a in range(1, 9) for b in range(1, 9)]
    rows = [
        {"instruction": f"{a} + {b}?", "input": "", "output": f"It is {a + b}."} for a, b in pairs
    ]
    Path("data").mkdir()
    Path("data/sums.json").write_text(json.dumps(rows))
    Path("data/dataset_info.json").write_text(json.dumps({"sums": {"file_name": "sums.json"}}))


if __name__ == "__main__":
    write_models()
    write_data()
