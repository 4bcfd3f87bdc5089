"""Run, it writes the sums and a chat template in verl's forms. Imported, it gives the reward."""

import json
from pathlib import Path

TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """Reward letters, so that a random model's answers differ in their scores."""
    return sum(map(str.isalpha, solution_str)) / max(1, len(solution_str))


def write_data():
    import pandas

    rows = []
    for row in json.loads(Path("data/sums.json").read_text()):
        question = {"role": "user", "content": row["instruction"]}
        rows.append(
            {
                "messages": [question, {"role": "assistant", "content": row["output"]}],
                "prompt": [question],
                "data_source": "sums",
                "reward_model": {"style": "rule", "ground_truth": row["output"]},
            }
        )
    pandas.DataFrame(rows).to_parquet("data/sums.parquet")
    Path("dense/chat_template.jinja").write_text(TEMPLATE)


if __name__ == "__main__":
    write_data()
