"""The options, defined once for arguments, flags and environment variables."""

from __future__ import annotations

import datetime
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from .report import job_command
from .report.incident import Incident
from .report.redaction import printable

Policy = Literal["raise", "skip", "replace"]
Loss = Literal["raise", "continue"]
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

DISABLE_VARIABLE = "STEADYLOADER_DISABLE"
VERBOSE_VARIABLE = "STEADYLOADER_VERBOSE"
LAUNCHER_VARIABLE = "STEADYLOADER_LAUNCHER"
MAILBOX_VARIABLE = "STEADYLOADER_MAILBOX"
PROFILER_VARIABLE = "STEADYLOADER_PROFILER"
_WARNED_VARIABLE = "STEADYLOADER_WARNED_OF"
"""The misspelt variables that this process or an ancestor has already told of."""

_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off", "none")
_NUMBER = r"\d*\.?\d+(?:e[+-]?\d+)?"
_DURATION = rf"({_NUMBER}) ?([a-df-z][a-z]*) ?"
_SECONDS_IN = {
    unit: seconds
    for seconds, units in (
        (0.001, "ms"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
    )
    for unit in units.split()
}


@dataclass(frozen=True)
class Option:
    """One option's flag, variable and check, made from its field in `Options`."""

    name: str
    parse: Callable[[Any], Any]
    valid: str
    help: str
    metavar: str | None = None
    in_shell: bool = True
    is_repeatable: bool = False
    of_a_loader: bool = True
    none_is_a_value: bool = False
    """Whether None overrides `install()` and the environment; otherwise it means "not given"."""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "STEADYLOADER_" + self.name.upper()

    def check(self, value: object, spelled: str) -> Any:
        try:
            return self.parse(value)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"{spelled} must be {self.valid}, not {value!r}") from None


def _number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError
    return float(value)


def _one_of(*choices: str) -> Callable[[object], object]:
    def parse(value: object) -> object:
        choice = value.strip().lower() if isinstance(value, str) else value
        if choice not in choices:
            raise ValueError
        return choice

    return parse


def _budget(value: object) -> int | float:
    if isinstance(value, str):
        text = value.strip()
        if text.endswith("%") and 0 <= float(text[:-1]) <= 100:
            return float(text[:-1]) / 100
        value = int(text) if text.isdigit() else float(text)
    amount = _number(value)
    if 0 <= amount <= 1 and not isinstance(value, numbers.Integral):
        return amount
    if amount < 0 or amount != int(amount):
        raise ValueError
    return int(amount)


def _count(value: object) -> int:
    if not 1 <= (count := _number(value)) <= 1024 or count != int(count):
        raise ValueError
    return int(count)


def _seconds(value: object) -> float:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    elif isinstance(value, str) and re.fullmatch(f"(?:{_DURATION})+", text := value.strip().lower()):
        try:
            value = sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(_DURATION, text))
        except KeyError:
            raise ValueError from None
    if not (seconds := _number(value)) > 0:
        raise ValueError
    return seconds


def _size(value: object) -> int:
    if isinstance(value, str):
        match = re.fullmatch(r"([\d._]+(?:e\+?\d+)?) ?(?:([kmgt])(i?)(b?)|b)?", value.strip().lower())
        if match is None:
            raise ValueError
        number, prefix, binary, byte = match.groups()
        base = 1000 if byte and not binary else 1024  # a bare "2G" as Docker and Slurm mean it
        value = float(number) * base ** ("kmgt".index(prefix) + 1 if prefix else 0)
    if not (size := _number(value)) >= 1:
        raise ValueError
    return int(size)


def _or_none(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def parse_or_none(value: object) -> Any:
        is_off = value is None or (isinstance(value, str) and value.strip().lower() in ("none", "off"))
        return None if is_off else parse(value)

    return parse_or_none


def _switch(value: object) -> bool:
    if str(value).strip().lower() not in _YES + _NO:
        raise ValueError
    return str(value).strip().lower() in _YES


def _folder(value: Any) -> str | Literal[False]:
    if value is False or (isinstance(value, str) and value.strip().lower() in _NO):
        return False
    path = os.fsdecode(value)
    if not path or "\0" in path:
        raise ValueError
    return os.path.expanduser(path)


def _paths(value: Any) -> tuple[str, ...]:
    """Return a path, or several, as absolute paths. A variable holds several as PATH does."""
    if isinstance(value, str) and not os.path.exists(value):
        value = [part for part in value.split(os.pathsep) if part] or [""]
    given = [value] if isinstance(value, str | bytes | os.PathLike) else value
    paths = [os.path.expanduser(os.fsdecode(path)) for path in given]
    if not all(paths) or any("\0" in path for path in paths):
        raise ValueError
    return tuple(map(os.path.abspath, paths))


def _callback(value: object) -> object:
    if value is not None and not callable(value):
        raise TypeError
    return value


def _option(default: Any, parse: Callable[[Any], Any], **description: Any) -> Any:
    return field(default=default, metadata={"parse": parse, **description})


@dataclass(frozen=True)
class Options:
    """The value of every option for one loader.

    Each field defines its option: the flag, the variable, the checks and the help all follow from it. A
    new one also needs a parameter in `DataLoader.__init__` and in `install`, for the sake of type checkers
    and of Lightning, which rebuilds a loader from its signature.
    """

    on_bad_sample: Policy = _option(
        "raise",
        _one_of("raise", "skip", "replace"),
        valid="'raise', 'skip' or 'replace'",
        help="what to do with a sample that cannot be loaded (default: raise)",
        metavar="raise|skip|replace",
    )
    max_bad_samples: int | float | None = _option(
        None,
        _budget,
        valid="a count (0 or more) or a fraction of the dataset (0.0 to 1.0)",
        help="distinct samples that may be left out, as a count or a fraction "
        "(default: 0.01 of the dataset, from 10 to 1000)",
        metavar="N",
    )
    sample_timeout: float | None = _option(
        None,
        _or_none(_seconds),
        valid="a positive number of seconds, a time such as '30s' or '2m', or None",
        help="count a sample as hung when it takes longer than this (default: none)",
        metavar="SECONDS",
        none_is_a_value=True,
    )
    max_worker_memory: int | None = _option(
        None,
        _or_none(_size),
        valid="a number of bytes, a size such as '2GB' or '512MiB', or None",
        help="replace a worker, between batches, when its private memory is larger (default: none)",
        metavar="SIZE",
        none_is_a_value=True,
    )
    max_recovery_time: float = _option(
        300,
        _seconds,
        valid="a positive number of seconds, or a time such as '30s' or '5m'",
        help="the longest that a new worker may take to find its place in an IterableDataset (default: 300)",
        metavar="SECONDS",
    )
    clean_start: bool = _option(
        False,
        _switch,
        valid="True or False",
        help="start workers in a fresh interpreter instead of forking them",
    )
    report_dir: str | Literal[False] = _option(
        "steadyloader-reports",
        _folder,
        valid="a folder, or False to write no reports",
        help="where reports go; 'false' writes none (default: steadyloader-reports)",
        metavar="FOLDER",
    )
    on_incident: Callable[[Incident], object] | None = _option(
        None,
        _callback,
        valid="a function that takes an Incident",
        help="called in the trainer with each incident",
        in_shell=False,
        none_is_a_value=True,
    )
    on_stream_loss: Loss = _option(
        "raise",
        _one_of("raise", "continue"),
        valid="'raise' or 'continue'",
        help="what to do when an IterableDataset cannot be brought back exactly (default: raise)",
        metavar="raise|continue",
    )
    stream_standby: bool = _option(
        False,
        _switch,
        valid="True or False",
        help="keep a sleeping copy of each worker of an IterableDataset to recover from",
    )
    exclude: tuple[str, ...] = _option(
        (),
        _paths,
        valid="a file or a folder that lists samples, or a list of those",
        help="never load the samples in this result of scan or replay, report, folder of reports, or text "
        "file with an index on each line; may be repeated",
        metavar="PATH",
        is_repeatable=True,
    )
    autoscale: bool = _option(
        False,
        _switch,
        valid="True or False",
        help="choose the worker count and the read-ahead while the job runs; augmentations are not torch's",
    )
    max_workers: int | None = _option(
        None,
        _or_none(_count),
        valid="a whole number from 1 to 1024, or None",
        help="the most workers that autoscale may start (default: by the CPUs and the memory)",
        metavar="N",
        none_is_a_value=True,
    )
    on_state_loss: Loss | None = _option(
        None,
        _one_of("raise", "continue"),
        valid="'raise' or 'continue'",
        help="what to do when a new worker of a map-style dataset cannot be shown to load the right records "
        "(default: raise; but continue with skip, replace or a memory limit)",
        metavar="raise|continue",
    )
    show_locals: bool = _option(
        False,
        _switch,
        valid="True or False",
        help="put the values of all local variables in reports, which may give private data away",
    )
    record: bool = _option(
        False,
        _switch,
        valid="True or False",
        help="keep a record of every batch in the report folder, from which `replay --batch` makes it again",
    )
    resumable: bool = _option(
        False,
        _switch,
        valid="True or False",
        help="put each rank's place into the checkpoints of Lightning, Accelerate and transformers",
        of_a_loader=False,
    )

    def __post_init__(self) -> None:
        if self.on_state_loss is None:
            asks_for_new_workers = self.on_bad_sample != "raise" or self.max_worker_memory is not None
            object.__setattr__(self, "on_state_loss", "continue" if asks_for_new_workers else "raise")

    def bad_sample_budget(self, dataset_size: int | None) -> int:
        """Return how many distinct samples may be left out."""
        if isinstance(self.max_bad_samples, int):
            return self.max_bad_samples
        if self.max_bad_samples is None or dataset_size is None:
            return min(max((dataset_size or 0) // 100, 10), 1000)
        return math.floor(round(self.max_bad_samples * dataset_size, 6))


OPTIONS = {definition.name: Option(definition.name, **definition.metadata) for definition in fields(Options)}

installed: dict[str, Any] = {}
"""What `install()` was given."""


class _Unset:
    """The default of an argument that was not given."""

    def __repr__(self) -> str:
        return "<default>"


UNSET: Any = _Unset()


def check_arguments(arguments: Mapping[str, object]) -> dict[str, Any]:
    """Return the options among `arguments` that were really given, in their canonical form."""
    return {
        name: option.check(value, name)
        for name, option in OPTIONS.items()
        if (value := arguments.get(name, UNSET)) is not UNSET
        and (value is not None or option.none_is_a_value)
    }


def resolve(arguments: Mapping[str, object]) -> Options:
    """Return the options in force. An argument beats `install()`, which beats the environment."""
    values = {**installed, **check_arguments(arguments)}
    for name, option in OPTIONS.items():
        if option.in_shell and name not in values and (text := os.environ.get(option.variable, "").strip()):
            values[name] = option.check(text, option.variable)
    return Options(**values)


def is_resumable() -> bool:
    """Say whether `resumable` is on.

    It does not look at the other variables, which may be wrong: torch is being imported.
    """
    return bool(installed.get("resumable", switched_on(OPTIONS["resumable"].variable)))


def switched_on(variable: str, environment: Mapping[str, str] = os.environ) -> bool:
    return environment.get(variable, "").strip().lower() in _YES


def misspelt_variables(environment: MutableMapping[str, str]) -> list[str]:
    """Return a warning for each unknown variable of ours that has had none.

    They are noted in `environment`, for the whole job.
    """
    public = [DISABLE_VARIABLE, VERBOSE_VARIABLE, *(o.variable for o in OPTIONS.values() if o.in_shell)]
    warned_of = environment.get(_WARNED_VARIABLE, "").split()
    own = (LAUNCHER_VARIABLE, MAILBOX_VARIABLE, PROFILER_VARIABLE, job_command.VARIABLE, _WARNED_VARIABLE)
    known = {*public, *warned_of, *own}
    names = [name for name in list(environment) if name.upper().startswith("STEADYLOADER_")]
    if not (unknown := sorted(set(names) - known)):
        return []
    import difflib

    environment[_WARNED_VARIABLE] = " ".join([*warned_of, *unknown])
    nearest = (difflib.get_close_matches(name.upper(), public, n=1, cutoff=0)[0] for name in unknown)
    return [
        printable(f"{name} is not a variable of steadyloader's, and is ignored. Did you mean {meant}?")
        for name, meant in zip(unknown, nearest, strict=True)
    ]
