"""The public API of whichever blurr_mp is imported, as data."""

import argparse
import dataclasses
import inspect
import io
from contextlib import redirect_stderr
from enum import Enum

from fastai.learner import Learner

import blurr_mp.all
import blurr_mp.compat
from blurr_mp.cli.main import make_parser

SHORTEST_LINES = {"train": [], "plan": ["gpt2", "--batch-size", "1"]}
VALUES = ["0", "1", "3", "0.5", "2e9", "auto", "on", "off", "text", "0,1", "[0, 1]", "{0: [0], 1: [1]}", "8x40GiB"]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("blurr_mp")


def parameters(function):
    """The name, kind and default of each public parameter, in order."""
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "self" or name.startswith("_"):
            continue
        entry = {"name": name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            entry["default"] = getattr(parameter.default, "__name__", parameter.default)
        found.append(entry)
    return found


def signature_of(value):
    """The parameters of a function or a class of the library. None for anything else."""
    function = value.__init__ if inspect.isclass(value) else value
    if (inspect.isfunction(function) or inspect.ismethod(function)) and is_ours(function):
        return parameters(function)
    return None


def _members(cls):
    """The public attributes that the library's classes define, without those inherited from other libraries."""
    if issubclass(cls, Enum):
        return list(cls.__members__)
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if not name.startswith("_"))


def python_api():
    """Each public name, with its parameters if it is the library's own and can be called."""
    found = {}
    for module in (blurr_mp.all, blurr_mp.compat):
        for name in module.__all__:
            path, value = f"{module.__name__}:{name}", getattr(module, name)
            found[path] = None if name == "Plan" else signature_of(value)  # Only `plan_training` makes a `Plan`.
            for member in _members(value if inspect.isclass(value) else type(value)):
                found[f"{path}.{member}"] = signature_of(getattr(value, member, None))
    for name, method in vars(Learner).items():
        if inspect.isfunction(method) and is_ours(method):
            found[f"fastai.learner:Learner.{name}"] = parameters(method)
    return found


def homes():
    """`module:attribute` where each public class and function is defined, which is how a pickle names it."""
    found = set()
    for module in (blurr_mp.all, blurr_mp.compat):
        for name in module.__all__:
            value = getattr(module, name)
            named = value if callable(value) else type(value)
            if is_ours(named):
                found.add(f"{named.__module__}:{named.__qualname__}")
    return found


def flags_of(command):
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {flag: action for action in commands.choices[command]._actions for flag in action.option_strings}


def parsed(command, flag, *value):
    """What `blurr-mp command flag value` is read as, or None if it is refused."""
    try:
        with redirect_stderr(io.StringIO()):
            arguments = make_parser().parse_args([command, *SHORTEST_LINES[command], flag, *value])
    except SystemExit:
        return None
    return repr(getattr(arguments, flags_of(command)[flag].dest))


def command_line():
    """For each command and flag, the values that it accepts and what each is read as. A switch has the value ""."""
    found = {}
    for command in SHORTEST_LINES:
        for flag, action in flags_of(command).items():
            if action.dest == "help":
                continue
            if action.nargs == 0:
                readings = {"": parsed(command, flag)}
            else:
                readings = {value: parsed(command, flag, value) for value in action.choices or VALUES}
            found[f"{command} {flag}"] = {value: reading for value, reading in readings.items() if reading}
    return found
