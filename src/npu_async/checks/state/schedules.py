"""Tells whether two learning-rate schedulers would go on alike, whatever their counters say."""

import contextlib
import copy
import dis
import functools
import inspect
import math
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

_STEPS_AHEAD = (*range(1, 65), *(2**power for power in range(7, 21)))
_DIGITS = 6  # a rate that was computed in another order may differ in its last ones
_CONSTANT = (int, float, str, type(None))
_SIDE_EFFECTS = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR")
_PURE_BUILTINS = (abs, bool, float, int, len, max, min, pow, round, sum)


def rounded(rates: Iterable[Any]) -> list[str]:
    """Return the rates as texts, but not one on a device, whose reading would wait for it."""
    readable = (rate for rate in rates if not isinstance(rate, torch.Tensor) or rate.is_cpu)
    return [f"{float(rate):.{_DIGITS}g}" for rate in readable if rate is not None]


def outlook_of(scheduler: LRScheduler) -> object:
    """Return the rates that the scheduler has ahead, or else what is known to decide them."""
    fields = vars(scheduler)
    if type(scheduler).get_lr is LRScheduler.get_lr:  # it follows a metric, or other schedulers
        counters = {name: fields[name] for name in fields if not name.startswith("_")}
        return {name: value for name, value in counters.items() if isinstance(value, int | float)}
    rates = (group["lr"] for group in scheduler.optimizer.param_groups)
    is_on_a_device = any(isinstance(rate, torch.Tensor) and not rate.is_cpu for rate in rates)
    functions = (*fields.get("lr_lambdas", ()), fields.get("_scale_fn_custom"))
    is_torchs = type(scheduler).get_lr.__module__ == LRScheduler.__module__
    if is_on_a_device or not (is_torchs and all(map(_is_pure, functions))):
        return rounded(fields.get("_last_lr", ()))
    twin: Any = copy.copy(scheduler)
    groups = [dict(group) for group in scheduler.optimizer.param_groups]
    twin.optimizer = types.SimpleNamespace(param_groups=groups)
    twin._get_lr_called_within_step = True  # or it would warn
    ahead = []
    with contextlib.suppress(Exception):  # a schedule may refuse a step past its end in any way
        for steps in _STEPS_AHEAD:
            twin.last_epoch = scheduler.last_epoch + steps
            ahead.append(rounded(twin.get_lr()))
    return ahead


def _is_pure(value: object) -> bool:
    """Return whether calling it, or using it in a function, can change nothing in the program."""
    if isinstance(value, functools.partial):
        return all(map(_is_pure, (value.func, *value.args, *value.keywords.values())))
    if isinstance(value, tuple | list):
        return all(isinstance(item, _CONSTANT) for item in value)
    if not isinstance(value, types.FunctionType):
        return isinstance(value, _CONSTANT) or any(
            value is pure for pure in (math, *_PURE_BUILTINS)
        )
    names = inspect.getclosurevars(value)
    used = (*names.nonlocals.values(), *names.globals.values(), *names.builtins.values())
    calls_no_python = not any(isinstance(item, types.FunctionType) for item in used)
    stores = any(step.opname in _SIDE_EFFECTS for step in dis.get_instructions(value))
    return calls_no_python and not stores and all(map(_is_pure, used))
