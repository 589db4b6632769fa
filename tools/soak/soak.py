"""A seeded, bounded chaos run: every epoch must equal torch's undisturbed one, and nothing may leak.

A dataset with state may end its job with an error instead.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import itertools
import json
import logging
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from multiprocessing import forkserver, resource_tracker
from pathlib import Path

import board
import numpy as np
import psutil
import torch
import victims
import with_state
import xxhash
from board import BATCHES, BUDGET, EXPERIMENT_IS_NEAR, FAULTS, WOKEN

import steadyloader
from steadyloader.engine.backends.linux.probe import Probe
from steadyloader.engine.backends.linux.process import WorkerProcess
from steadyloader.engine.faults.streams import attempts
from steadyloader.engine.state.snapshots import ResumeFrom

CRASHER = 42
SECONDS_FOR_A_SCENARIO = 300
MEMORY_SLACK = 30 << 20
MAPPING_SLACK = 20
SECONDS_TO_REPEAT = 0.001
"""So that streams as short as these are brought back from their states too."""
ENOUGH_FOR_EVERY_MOMENT = 500
Scenario = collections.namedtuple("Scenario", "method kind persistent")
SHARES = {"fork": 16, "forkserver": 7, "spawn": 1}
"""Of the faults. A spawned worker takes seconds to replace."""
MAP_STYLE = {"map": victims.Samples, "lazily seeded": victims.LazilySeeded, "buffer": victims.KeepsABuffer}
SCENARIOS = [
    *itertools.starmap(Scenario, itertools.product(SHARES, ("map", "stream"), (False, True))),
    Scenario("fork", "lazily seeded", False),
    Scenario("fork", "lazily seeded", True),
    Scenario("fork", "buffer", False),
    Scenario("fork", "stateful stream", False),
    Scenario("fork", "stateful stream", True),
    Scenario("fork", "standby", False),
    Scenario("forkserver", "standby", True),
    Scenario("fork", "large", True),
    Scenario("fork", "autoscale", False),
    Scenario("fork", "autoscale", True),
    Scenario("fork", "bad sample", False),
    Scenario("forkserver", "bad sample", True),
]


def digests(loader):
    """Some batches are kept, and must be the same at the end of the epoch."""
    kept = []
    for number, batch in enumerate(loader):
        yield digest_of(batch)
        if number % 5 == 0:
            kept.append(batch)
    yield from map(digest_of, kept)


def digest_of(batch):
    return [xxhash.xxh3_64_intdigest(np.asarray(part)) for part in batch]


def loaders_for(scenario, seed, incidents):
    """Ours and torch's. Where a sample really crashes, torch's is spared it.

    Under autoscale, an undisturbed loader of ours stands in for torch's.
    """
    common = {
        "num_workers": 2,
        "collate_fn": victims.collate,
        "worker_init_fn": victims.set_up_worker,
        "persistent_workers": scenario.persistent,
    }
    ours = theirs = {"dataset": victims.Stream(), "batch_size": 4}
    options = {"on_bad_sample": "skip", "sample_timeout": 0.5, "report_dir": False, "on_incident": incidents}
    reference = torch.utils.data.DataLoader
    if kind := MAP_STYLE.get(scenario.kind):
        ours = theirs = {"dataset": kind(), "batch_size": 4, "shuffle": True}
    elif scenario.kind == "autoscale":
        ours = theirs = {
            "dataset": victims.SameInAnyWorker(),
            "batch_size": 4,
            "shuffle": True,
            "autoscale": True,
        }
        reference = steadyloader.DataLoader
    elif scenario.kind == "stateful stream":
        ours = theirs = {"dataset": victims.StatefulStream(), "batch_size": 4}
    elif scenario.kind == "standby":
        options["stream_standby"] = True
    elif scenario.kind == "large":  # plain tensors of 2 MB travel another way
        ours = theirs = {"dataset": victims.Samples(floats=1 << 17), "batch_size": 4, "shuffle": True}
        del common["collate_fn"]
    elif scenario.kind == "bad sample":
        batches = [list(range(start, start + 4)) for start in range(0, 96, 4)]
        ours = {"dataset": victims.Samples(CRASHER), "batch_sampler": batches}
        theirs = ours | {"batch_sampler": [[key for key in batch if key != CRASHER] for batch in batches]}
    return (
        steadyloader.DataLoader(
            **ours,
            **common,
            **options,
            multiprocessing_context=scenario.method,
            generator=torch.Generator().manual_seed(seed),
        ),
        reference(**theirs, **common, generator=torch.Generator().manual_seed(seed)),
    )


def play(scenario, faults, seed, causes):
    """Returns the number of epochs."""

    def note(incident):
        causes[incident.cause] += 1
        if outcome := incident.evidence.get("recovery"):
            way = re.search(r"brought back (from [\w ]+);", incident.evidence["recovery_note"])
            causes[f"{outcome} {way[1]}" if way else outcome] += 1
            outcomes[len(seen) - 1].append(outcome)
        if incident.action not in ("retried", "warned") and incident.sample["index"] != CRASHER:
            problems.append(f"an innocent sample was {incident.action}:\n{incident}")

    cells, problems, seen, outcomes = board.cells(), [], [], collections.defaultdict(list)
    ours, theirs = loaders_for(scenario, seed, note)
    cells[EXPERIMENT_IS_NEAR] = scenario.kind == "bad sample"
    cells[BUDGET] += faults
    while cells[FAULTS] < cells[BUDGET]:
        seen.append([])
        for digest in digests(ours):
            seen[-1].append(digest)
            cells[BATCHES] += 1
    del ours
    for number, epoch in enumerate(seen):
        # A replacement that had made only its first batch is rightly verified; a later one may then differ.
        is_admitted = scenario.kind == "buffer" and "differs" in outcomes[number]
        if epoch != list(digests(theirs)) and not is_admitted:
            problems.append(f"epoch {number} differs from torch's; its incidents said {outcomes[number]}")
        elif scenario.kind != "buffer" and "differs" in outcomes[number]:
            problems.append(f"an incident said that epoch {number} differs, and it is equal to torch's")
    if problems:
        sys.exit(f"{scenario}, seed {seed}: {problems[0]}")
    return len(seen)


def announce_woken_workers():
    """Those from a standby are no children of the trainer's, so the saboteur would not know them."""
    wake = WorkerProcess._wake

    def wake_and_announce(self, *arguments):
        wake(self, *arguments)
        if arguments[1].state.resumption and arguments[1].state.resumption.way is ResumeFrom.STANDBY:
            board.cells()[WOKEN] = self.pid

    WorkerProcess._wake = wake_and_announce


def holdings():
    gc.collect()
    time.sleep(0.3)  # for the feeder threads of torch's loader
    me = psutil.Process()
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return {
        "processes": len(me.children(recursive=True)),
        "descriptors": me.num_fds(),
        "slabs": sum("memfd:" in line for line in mappings),
        "mappings": len(mappings),
        "memory": me.memory_info().rss,
    }


def announce_experiments():
    start = Probe.__init__

    def init(self, *arguments):
        start(self, *arguments)
        board.reach("experiment", self.worker.pid)

    Probe.__init__ = init


def chaos(faults, seed):
    forkserver.set_forkserver_preload(["torch", "steadyloader.engine.worker.entry"])
    resource_tracker.ensure_running()
    forkserver.ensure_running()
    attempts._SECONDS_TO_REPEAT = SECONDS_TO_REPEAT
    announce_experiments()
    announce_woken_workers()
    helpers = [str(child.pid) for child in psutil.Process().children()]
    command = [sys.executable, Path(__file__).with_name("saboteur.py"), str(seed), *helpers]
    saboteur = subprocess.Popen(command, stdout=subprocess.PIPE)
    causes, epochs, held = collections.Counter(), 0, []
    weight = sum(SHARES[scenario.method] for scenario in SCENARIOS)
    try:
        # The first two fill the caches against which the rest is measured.
        for number, scenario in enumerate([SCENARIOS[-2], SCENARIOS[0], *SCENARIOS]):
            faulthandler.dump_traceback_later(SECONDS_FOR_A_SCENARIO, exit=True)
            count = -(-faults * SHARES[scenario.method] // weight) if number > 1 else 2
            epochs += play(scenario, count, seed + number, causes)
            held.append(holdings())
            print(f"{scenario}: {count} faults; {held[-1]}", flush=True)
    finally:
        faulthandler.cancel_dump_traceback_later()
        board.cells()[BUDGET] = -1
        counts = json.loads(saboteur.communicate()[0])
    slack = {"memory": MEMORY_SLACK, "mappings": MAPPING_SLACK}
    if grown := [name for name, count in held[-1].items() if count > held[1][name] + slack.get(name, 0)]:
        sys.exit(f"not flat: {', '.join(grown)}")
    if faults >= ENOUGH_FOR_EVERY_MOMENT and (
        missed := {*board.MOMENTS, "a standby", "a woken standby", "a template"} - set(counts)
    ):
        sys.exit(f"never struck during: {', '.join(sorted(missed))}")
    ways = {f"verified {way.value}" for way in ResumeFrom if way is not ResumeFrom.UNCHECKED_STATE}
    if faults >= ENOUGH_FOR_EVERY_MOMENT and (missed := {*ways, "differs"} - set(causes)):
        sys.exit(f"no recovery was: {', '.join(sorted(missed))}")
    print(f"{board.cells()[FAULTS]} faults in {epochs} epochs, each equal to torch's or reported to differ")
    print(f"struck: {dict(sorted(counts.items()))}\nverdicts: {dict(causes)}")


def trouble_datasets_with_state(count, seed):
    chance, survived = random.Random(seed), 0
    for _ in range(count):
        faulthandler.dump_traceback_later(SECONDS_FOR_A_SCENARIO, exit=True)
        problem, has_survived = with_state.problem_with(with_state.random_plan(chance))
        if problem:
            sys.exit(problem)
        survived += has_survived
    faulthandler.cancel_dump_traceback_later()
    print(f"{count} troubled jobs with state: {survived} gave torch's records, and the rest an error")


def train_for_ever(dataset):
    os.setsid()
    while True:
        collections.deque(steadyloader.DataLoader(dataset, 4, num_workers=2, stream_standby=True), maxlen=1)


def kill_trainers(count, seed):
    chance = random.Random(seed)
    for _ in range(count):
        dataset = chance.choice([victims.Samples, victims.Stream])()
        trainer = multiprocessing.get_context("fork").Process(target=train_for_ever, args=[dataset])
        trainer.start()
        while not psutil.Process(trainer.pid).children():
            time.sleep(0.0005)
        time.sleep(chance.random() ** 2 / 10)
        os.kill(trainer.pid, chance.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGABRT]))
        deadline = time.monotonic() + 5
        while orphans := living_in_session(trainer.pid):
            if time.monotonic() > deadline:
                os.killpg(trainer.pid, signal.SIGKILL)
                sys.exit(f"a killed trainer left {orphans}")
            time.sleep(0.002)
        trainer.join()
    print(f"{count} trainers killed, with no orphan")


def living_in_session(session):
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="at least this many")
    parser.add_argument("--trainers", type=int, default=100, help="how many to kill")
    parser.add_argument("--jobs", type=int, default=300, help="how many with a dataset that has state")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="by default a new one")
    parser.add_argument("--no-spawn", action="store_true", help="leave out the slow start method")
    parser.add_argument("--verbose", action="store_true", help="print each incident")
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}", flush=True)
    if arguments.no_spawn:
        SCENARIOS[:] = [scenario for scenario in SCENARIOS if scenario.method != "spawn"]
    if not arguments.verbose:
        logging.getLogger("steadyloader").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "This (DataLoader will create|process .* is multi-threaded)")
    multiprocessing.set_start_method("fork")
    torch.set_num_threads(1)
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(4096)
        os.environ[board.VARIABLE] = file.name
        kill_trainers(arguments.trainers, arguments.seed)
        trouble_datasets_with_state(arguments.jobs, arguments.seed)
        chaos(arguments.faults, arguments.seed)


if __name__ == "__main__":
    main()
