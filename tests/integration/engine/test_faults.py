"""Each fault at each stage, on real processes."""

import signal
import sys

import pytest
import support
from support import Noisy, NoisyStream, Times, ids, outline
from torch.utils.data import default_collate

from steadyloader import DataLoader, WorkerError
from steadyloader.engine.state.generators import Generators
from steadyloader.engine.worker.autoscaled_worker import AutoscaledWorker
from steadyloader.engine.worker.map_worker import MapWorker

pytestmark = pytest.mark.usefixtures("_no_clean_probe")
DEATHS = {
    "segfault": "is killed by signal: Segmentation fault",
    "abort": "is killed by signal: Aborted",
    "kill": "is killed by signal: Killed",
    "terminate": "is killed by signal: Terminated",
    "hard_exit": "exited unexpectedly with exit code 3",
}
STAGES = ["init", "sample", "getitems", "collate", "pickling", "open", "stream"]


class Hook:
    def __init__(self, fault):
        self.fault = fault

    def __call__(self, worker):
        self.fault()


class FaultyCollate(Hook):
    def __call__(self, samples):
        if samples[0][0] == 4:
            self.fault()
        return default_collate(samples)


class FaultyPickle(Hook):
    def __call__(self, samples):
        self.batch = default_collate(samples)
        return self if samples[0][0] == 4 else self.batch

    def __reduce__(self):
        if "batch" not in vars(self):
            return type(self), (self.fault,)
        self.fault()
        return default_collate, (list(self.batch),)


class FaultyOpen(NoisyStream):
    def __iter__(self):
        self.rows.faults["open"]()
        return super().__iter__()


def loader_with(fault, stage, **options):
    dataset, arguments = {
        "init": (Noisy(8), {"worker_init_fn": Hook(fault)}),
        "sample": (Noisy(8, {5: fault}), {}),
        "getitems": (support.Batched(8, {5: fault}), {}),
        "collate": (Noisy(8), {"collate_fn": FaultyCollate(fault)}),
        "pickling": (Noisy(8), {"collate_fn": FaultyPickle(fault)}),
        "open": (FaultyOpen((8,), {"open": fault}), {}),
        "stream": (NoisyStream((8,), {5: fault}), {}),
    }[stage]
    return DataLoader(dataset, 2, num_workers=1, **arguments, **options)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", DEATHS)
def test_one_death_is_survived(fault, stage):
    loader = loader_with(Times(getattr(support, fault)), stage)
    assert ids(loader) == list(range(8))
    assert [incident.action for incident in loader.incidents] == ["retried"]


CAUSES = {
    "init": "worker-init-failure",
    "open": "worker-init-failure",
    "collate": "collate-failure",
    "pickling": "unknown",
}


@pytest.mark.parametrize(
    ("fault", "stage"),
    [("segfault", stage) for stage in STAGES] + [(fault, "sample") for fault in list(DEATHS)[1:]],
)
def test_a_death_that_repeats_is_raised_in_its_turn(fault, stage):
    loader = loader_with(
        getattr(support, fault), stage, **({"on_bad_sample": "skip"} if stage in CAUSES else {})
    )
    seen = []
    with pytest.raises(WorkerError, match=rf"^DataLoader worker \(pid \d+\) {DEATHS[fault]}") as caught:
        seen.extend(loader)
    incident = caught.value.incident
    assert ids(seen) == ([] if stage in ("init", "open") else [0, 1, 2, 3])
    assert loader.incidents == [incident]
    assert (incident.cause, incident.action) == (CAUSES.get(stage, "native-crash-on-sample"), "raised")
    if stage == "stream":
        assert incident.sample["position"] == 5 and "tem 5 of worker 0's stream" in str(caught.value)
    else:
        assert (incident.sample or {}).get("index") == (None if stage in CAUSES else 5)
    if fault in ("segfault", "abort") or (fault == "terminate" and sys.platform == "linux"):
        assert incident.signal in signal.Signals.__members__ and f"in {fault}" in str(caught.value)


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "pickling"])
def test_an_exception_keeps_its_type_and_torchs_text(stage):
    with pytest.raises(
        ValueError, match=r"^Caught ValueError in DataLoader worker process 0.\nOriginal Traceback"
    ):
        list(loader_with(support.error, stage))


@pytest.mark.parametrize("stage", ["init", "sample", "getitems", "collate", "pickling"])
@pytest.mark.parametrize(("fault", "text"), [("sys_exit", "SystemExit"), ("stop_iteration", "StopIteration")])
def test_exceptions_that_would_end_the_loop_become_errors(fault, text, stage):
    with pytest.raises(WorkerError, match=text):
        list(loader_with(getattr(support, fault), stage))


def test_stop_iteration_is_an_error_without_workers_too():
    with pytest.raises(WorkerError, match="Sample 3 raises StopIteration"):
        list(DataLoader(Noisy(8, {3: support.stop_iteration})))


def test_sys_exit_is_the_trainers_own_without_workers():
    with pytest.raises(SystemExit):
        list(DataLoader(Noisy(8, {3: support.sys_exit}), on_bad_sample="skip"))


def test_a_failing_worker_init_fn_gives_its_own_error_for_every_batch():
    batches = iter(loader_with(support.error, "init", on_bad_sample="skip"))
    for _ in range(4):
        with pytest.raises(ValueError, match="worker_init_fn raises ValueError"):
            next(batches)
    assert list(batches) == []


def test_iteration_can_go_on_after_a_crash_was_raised():
    batches = iter(loader_with(support.segfault, "sample"))
    assert ids([next(batches), next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(WorkerError):
        next(batches)
    assert ids(batches) == [6, 7]


@pytest.mark.needs_linux
def test_an_unpicklable_sample_is_named_with_its_path():
    records = [{"tags": {"cat": 1}.keys() if index == 5 else []} for index in range(8)]
    loader = DataLoader(records, 4, collate_fn=list, num_workers=2, on_bad_sample="skip")
    with pytest.raises(WorkerError, match=r"Sample 5 holds a dict_keys.*batch\[1\]\['tags'\]"):
        list(loader)
    assert outline(loader) == [("unpicklable-batch", "raised", 5)]


class Unloadable:
    def __reduce__(self):
        return support.error, ()


@pytest.mark.needs_linux
def test_a_batch_that_does_not_unpickle_is_an_error_in_its_turn():
    batches = iter(DataLoader([1, Unloadable(), 3], None, num_workers=1))
    assert next(batches) == 1
    with pytest.raises(WorkerError, match="broken record"):
        next(batches)
    assert list(batches) == [3]


class NeedsTwo(Exception):
    def __init__(self, one, other):
        super().__init__(one, other)


def test_awkward_exception_classes():
    class Local(KeyError):
        pass

    for raised, seen in ((Local("x"), KeyError), (NeedsTwo(1, 2), RuntimeError)):

        def fault(raised=raised):
            raise raised

        with pytest.raises(seen, match=type(raised).__name__):
            list(DataLoader(Noisy(4, {1: fault}), num_workers=1))


@pytest.mark.needs_linux
@pytest.mark.parametrize("autoscale", [False, True])
@pytest.mark.parametrize("kind, method", [(Generators, "batch_made"), (MapWorker, "_prepare_for")])
def test_an_error_of_our_own_is_blamed_on_neither_the_dataset_nor_the_fork(
    kind, method, autoscale, monkeypatch
):
    kind = AutoscaledWorker if autoscale and kind is MapWorker else kind
    real = getattr(kind, method)

    def broken(*arguments):
        real(*arguments)
        raise KeyError("ours")

    monkeypatch.setattr(kind, method, broken)
    loader = DataLoader(Noisy(8), 2, num_workers=1, autoscale=autoscale, on_bad_sample="skip")
    with pytest.raises((KeyError, WorkerError), match="a bug in steadyloader"):
        list(loader)
    assert [(incident.cause, incident.sample) for incident in loader.incidents] == [("unknown", None)]
