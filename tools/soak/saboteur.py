"""Signal the trainer's workers and experiments from outside, in short bursts, at chosen moments."""

import collections
import contextlib
import json
import os
import random
import signal
import sys
import time

import psutil
from board import BATCHES, BUDGET, CALLER, EXPERIMENT_IS_NEAR, FAULTS, MOMENTS, VARIABLE, WANTED, WOKEN, cells

SIGNALS = [signal.SIGKILL] * 4 + [signal.SIGSEGV] * 2 + [signal.SIGABRT] * 2 + [signal.SIGSTOP]
STANDBY, TEMPLATE = "pt_data_standby", "pt_data_spare"
BATCHES_OF_AN_EPOCH = 26
BATCHES_BETWEEN_BURSTS = 12
"""Deaths without progress rightly end in an error."""


def children_of(parents):
    found = set()
    for parent in parents:
        with contextlib.suppress(OSError), open(f"/proc/{parent}/task/{parent}/children") as file:
            found |= set(map(int, file.read().split()))
    return found


def name_of(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm") as file:
        return file.read().strip()
    return None


class Saboteur:
    def __init__(self, seed, helpers):
        self.chance, self.board = random.Random(seed), cells()
        self.trainer = os.getppid()
        self.spared = {os.getpid(), *helpers}
        self.parents = [self.trainer, *helpers]
        self.struck, self.from_templates = set(), set()
        self.counts = collections.Counter()

    def workers(self):
        """With their templates and standbys, and the last worker that was woken from a standby."""
        found = children_of(self.parents)
        # A template's workers outlive it, and are then nobody's children.
        self.from_templates |= children_of(pid for pid in found if name_of(pid) == TEMPLATE)
        self.from_templates = {pid for pid in self.from_templates if self.is_ours(pid)}
        found |= self.from_templates
        if name_of(woken := self.board[WOKEN]) == "pt_data_worker" and self.is_ours(woken):
            found.add(woken)
        found |= {pid for pid in children_of(found) if name_of(pid) == STANDBY}
        self.struck &= found
        return found - self.spared - self.struck

    @staticmethod
    def is_ours(pid):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps") as mappings:
            return os.environ[VARIABLE] in mappings.read()
        return False

    def wait(self, condition, batches=BATCHES_OF_AN_EPOCH):
        deadline = self.board[BATCHES] + batches
        while self.board[FAULTS] < self.board[BUDGET] and self.board[BATCHES] < deadline:
            if os.getppid() != self.trainer:
                sys.exit()
            if result := condition():
                return result
            time.sleep(0.0005)
        return None

    def victim(self, moment):
        if moment == "any":
            time.sleep(self.chance.random() / 50)
            return self.chance.choice(sorted(self.workers()) or [None])
        if moment in ("start-up", "recovery"):
            known = self.workers()
            newcomer = self.wait(lambda: min(self.workers() - known, default=None))
            time.sleep(self.chance.random() ** 3 / 100)
            return newcomer
        self.board[WANTED] = MOMENTS.index(moment)
        return self.wait(lambda: self.board[CALLER])

    def strike(self, moment, pid=None):
        pid, number = pid or self.victim(moment), self.chance.choice(SIGNALS)
        try:
            process = psutil.Process(pid) if pid in self.workers() else None  # it guards against a reused pid
            if process is None or process.status() == psutil.STATUS_ZOMBIE or process.name() == "py-spy":
                return False
            whom = ["a standby"] * (process.name() == STANDBY) + ["a woken standby"] * (
                pid == self.board[WOKEN]
            )
            whom += ["a template"] * (process.name() == TEMPLATE and process.ppid() == self.trainer)
            process.send_signal(number)
        except psutil.Error:
            return False
        finally:
            self.board[WANTED] = self.board[CALLER] = 0
        self.struck.add(pid)
        self.board[FAULTS] += 1
        self.counts.update([moment, number.name, *whom])
        return True

    def strike_around_a_standby(self):
        """The standby itself; or its worker, and then the one that is woken from it."""
        pairs = [(pid, child) for pid in self.workers() for child in children_of([pid]) & self.workers()]
        pairs = [(pid, child) for pid, child in pairs if name_of(child) == STANDBY]
        if not pairs or self.board[FAULTS] >= self.board[BUDGET]:
            return
        (worker, standby), earlier = min(pairs), self.board[WOKEN]
        if self.chance.random() < 0.3:
            self.strike("any", standby)
        elif self.strike("any", worker) and self.wait(lambda: self.board[WOKEN] != earlier):
            time.sleep(self.chance.random() / 30)
            self.strike("any", self.board[WOKEN])
        self.wait(lambda: False, BATCHES_BETWEEN_BURSTS)

    def next_moment(self):
        """A loader experiments on its bad sample only once, which chance would mostly miss."""
        if self.board[EXPERIMENT_IS_NEAR]:
            self.board[EXPERIMENT_IS_NEAR] = 0
            return "experiment"
        return self.chance.choice([moment for moment in MOMENTS if moment != "recovery"])

    def run(self):
        while self.board[BUDGET] >= 0 and os.getppid() == self.trainer:
            if self.board[FAULTS] >= self.board[BUDGET]:
                time.sleep(0.005)
            elif self.strike(self.next_moment()):
                if self.chance.random() < 0.3:
                    self.strike("recovery")
                self.wait(lambda: False, BATCHES_BETWEEN_BURSTS)
                self.strike_around_a_standby()
        print(json.dumps(self.counts))


if __name__ == "__main__":
    Saboteur(int(sys.argv[1]), list(map(int, sys.argv[2:]))).run()
