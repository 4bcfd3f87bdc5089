"""Writes a tiny tokenizer, and made-up samples of full length in MindSpeed-LLM's format for tuning.

instruction_data.py FOLDER LENGTH PREFIX...  Each prefix gets tokens, a mask and labels.
"""

import sys

import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

SAMPLES, WORDS = 512, 100

folder, length, *prefixes = sys.argv[1:]
words = WordLevel({f"w{number}": number for number in range(WORDS)}, unk_token="w0")
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(words), pad_token="w0", bos_token="w1", eos_token="w2"
)
tokenizer.save_pretrained(f"{folder}/tokenizer")

tokens = 3 + torch.arange(int(length)) % (WORDS - 3)
fields = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
for prefix in prefixes:
    for field, sample in fields.items():
        path = f"{folder}/data_packed_{prefix}{field}_document"
        builder = IndexedDatasetBuilder(f"{path}.bin")
        for _ in range(SAMPLES):
            builder.add_item(sample)
            builder.end_document()
        builder.finalize(f"{path}.idx")
