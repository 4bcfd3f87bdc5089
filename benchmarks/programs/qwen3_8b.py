"""Writes a model folder with the shapes of Qwen3-8B and a hole for weights, and text to learn."""

import json
import struct
from pathlib import Path

import tokenizers
import torch
import transformers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
config = transformers.Qwen3Config(
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12_288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    architectures=["Qwen3ForCausalLM"],
    dtype="bfloat16",
)
config.save_pretrained("model")

symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *SPECIAL]
transformers.Qwen2Tokenizer(
    vocab={symbol: index for index, symbol in enumerate(symbols)},
    merges=[],
    eos_token=SPECIAL[2],
    pad_token=SPECIAL[0],
    additional_special_tokens=SPECIAL[1:],
).save_pretrained("model")

with torch.device("meta"):
    weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()
header, end = {"__metadata__": {"format": "pt"}}, 0
for name, weight in weights.items():
    start, end = end, end + 2 * weight.numel()
    header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
text = json.dumps(header).encode()
text += b" " * (-len(text) % 8)
with open("model/model.safetensors", "wb") as file:
    file.write(struct.pack("<Q", len(text)) + text)
    file.truncate(file.tell() + end)

Path("data").mkdir()
rows = [
    {"instruction": f"Count from {n}.", "input": "", "output": "more " * 500} for n in range(64)
]
Path("data/text.json").write_text(json.dumps(rows))
Path("data/dataset_info.json").write_text(json.dumps({"text": {"file_name": "text.json"}}))
