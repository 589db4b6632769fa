"""Each fatal signal, as it is reported of a worker and of any process."""

from __future__ import annotations

from typing import NamedTuple

from ...forensics.clues import Clue

# A wrapped line can start with such a word too.
_ALONE = r"(?<!signal:\n)(?<!signal: )(?<!Connection\n)(?<!Unexpected\n)"


class Signal(NamedTuple):
    """The wordings in which a log tells of one signal."""

    in_worker: Clue
    anywhere: Clue


def _signal(
    name: str, number: int, words: str, notice: str = "", also: tuple[str, ...] = (), abroad: str = ""
) -> Signal:
    """Return the clues for one signal.

    `notice` is what torch's handler calls it, and `abroad` what shells in other languages do.
    """
    notices = [f"Unexpected {notice} encountered in worker"] if notice else []
    shell = "|".join(filter(None, [words, abroad]))
    return Signal(
        Clue(f"killed by signal: {words}", *notices),
        Clue(
            f"(?<!signal) {words} (#)? core dumped",
            f"Fatal Python error: {words}",
            f"line # {words}",
            f"srun: error: * task # {words}",
            f"(with|received|by) signal {name}",
            f"Signal {number} {name}",
            f"died with Signals.{name}",
            f"Caught signal {number} {words}",
            f"exited on signal {number} {words}",
            *also,
            line=rf"(?:{_ALONE}^|[\]+] +)(?:{shell})(?:: \d+| ?[(\uff08].{{1,30}})?(?:$| {{2}}| python)"
            rf"|(?:zsh:|\d{{3}}) +(?i:{shell})(?: \(core dumped\))? +(?:\S*python|torchrun|accelerate)"
            rf"|(?:exit ?code|return code|exited with code)[ :=]{{1,5}}(?:-{number}|{128 + number})\b",
        ),
    )


SEGV = _signal(
    "SIGSEGV",
    11,
    "Segmentation fault",
    "segmentation fault",
    also=("fatal exception: access violation", "exit code * 0xC0000005", "segfault at * ip"),
    abroad="段错误|Speicherzugriffsfehler|Erreur de segmentation",
)
FPE = _signal("SIGFPE", 8, "Floating point exception", "floating-point exception")
ABRT = _signal("SIGABRT", 6, "Aborted", also=("Abort trap: 6",), abroad="已放弃")
ILL = _signal("SIGILL", 4, "Illegal instruction", abroad="非法指令")
BUS = _signal("SIGBUS", 7, "Bus error", "bus error", abroad="总线错误")
KILL = _signal("SIGKILL", 9, "Killed", abroad="已杀死|Getötet")
TERM = _signal("SIGTERM", 15, "Terminated", abroad="已终止")
