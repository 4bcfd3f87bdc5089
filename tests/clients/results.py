"""What a client's job left behind."""

import json
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")


def losses(folder):
    """From the last checkpoint of a Trainer."""
    states = [json.loads(path.read_text()) for path in folder.rglob("trainer_state.json")]
    history = max(states, key=lambda state: state["global_step"])["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def digests(job):
    return [line for line in job.out.splitlines() if line.startswith("weights ")]


def operators(job):
    return {event.name for event in job.log.find("call.first_use")}
