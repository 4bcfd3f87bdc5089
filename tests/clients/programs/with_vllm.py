"""Prints a model's greedy tokens. The first word says by what: `transformers` or `vllm`."""

import json
import sys

import psutil

# The second is longer than a page of the cache.
PROMPTS = ["1 + 2?", "The quick brown fox jumps over the lazy dog. " * 4, "a"]
NEW_TOKENS = 8


def by_transformers(model):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        tokens = loaded.generate(**given, do_sample=False, max_new_tokens=NEW_TOKENS)
        yield tokens[0, given.input_ids.shape[1] :].tolist()


def by_vllm(model, options):
    import vllm

    llm = vllm.LLM(model, tensor_parallel_size=2, **json.loads(options))
    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    answers = llm.generate(PROMPTS, greedy)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    print("host_bytes", sum(process.memory_full_info().pss for process in processes))
    return [list(answer.outputs[0].token_ids) for answer in answers]


if __name__ == "__main__":
    generate = {"transformers": by_transformers, "vllm": by_vllm}[sys.argv[1]]
    print("tokens", json.dumps(list(generate(*sys.argv[2:]))))
