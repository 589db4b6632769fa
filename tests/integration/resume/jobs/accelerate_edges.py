"""Scripts that peek, break, skip and roll back: the resume is exact, or Accelerate's own with a warning."""

import itertools

import accelerate
import common
import torch
from accelerate import skip_first_batches
from common import RANK, RANKS, StatefulLines, StaysAtItsEnd, warnings_given, without_steadyloader
from support import STORED, Noisy
from torch.utils.data import DataLoader

PERSISTENT = {"num_workers": 1, "persistent_workers": True}


def shuffled(**settings):
    return DataLoader(Noisy(8 * RANKS), 2, True, **settings)


def shuffled_hugging_face_stream():
    import datasets

    rows = datasets.Dataset.from_dict({"x": range(10)}).to_iterable_dataset(2).shuffle(seed=1, buffer_size=4)
    return DataLoader(
        rows, 2, collate_fn=lambda rows: torch.tensor([[row["x"]] * 5 for row in rows]).double()
    )


class Job:
    """Three epochs of a script, whose habits are these attributes."""

    loader = staticmethod(shuffled)
    is_stateful = is_seedable = skips_always = skips_by_itself = False
    peeks_at_the_start = peeks_at_each_step = evaluates = False
    steps_per_epoch = None

    def __init__(self, **habits):
        vars(self).update(habits)

    def prepare(self):
        common.seed(0)
        settings = accelerate.DataLoaderConfiguration(
            use_stateful_dataloader=self.is_stateful, use_seedable_sampler=self.is_seedable
        )
        self.accelerator, layers = (
            accelerate.Accelerator(cpu=True, dataloader_config=settings),
            common.model(),
        )
        self.layers, self.optimizer, self.batches, self.validation = self.accelerator.prepare(
            layers,
            torch.optim.Adam(layers.parameters(), 0.01),
            self.loader(),
            DataLoader(Noisy(8 * RANKS), 2, **PERSISTENT),
        )
        common.seed(RANK)
        self.seen, self.starts = [], []

    def step(self, batch):
        self.optimizer.zero_grad()
        self.accelerator.backward(loss := common.loss_of(self.layers, batch))
        self.optimizer.step()
        self.seen.append([batch.tolist(), loss.item()])

    def save(self, name, epoch, done):
        if name and epoch < 2:
            self.starts.append((len(self.seen), (f"{name}-{epoch}-{done}", epoch, done)))
            self.accelerator.save_state(self.starts[-1][1][0])

    def rest_of_the_epoch(self, done):
        if self.skips_by_itself:
            return itertools.islice(self.batches, done, None)
        if self.skips_always or (done and not self.is_stateful):
            return skip_first_batches(self.batches, done)
        return self.batches

    def fit(self, name=None, start=(None, 0, 0)):
        self.prepare()
        folder, first_epoch, done = start
        if folder:
            self.accelerator.load_state(folder)
        if self.peeks_at_the_start:
            next(iter(self.batches))
        for epoch in range(first_epoch, 3):
            for batch in self.rest_of_the_epoch(done):
                self.step(batch)
                if (done := done + 1) == self.steps_per_epoch:
                    break
                is_last = self.accelerator.gradient_state.end_of_dataloader
                if self.peeks_at_each_step and not is_last:
                    next(iter(self.batches))
                if not is_last:
                    self.save(name, epoch, done)
            if self.evaluates:
                self.seen.append([batch[:, 0].tolist() for batch in itertools.islice(self.validation, 2)])
            self.save(name, epoch + 1, done := 0)
        self.accelerator.wait_for_everyone()
        return self.seen


JOBS = {
    "break": Job(steps_per_epoch=3),
    "break-persistent": Job(steps_per_epoch=3, loader=lambda: shuffled(**PERSISTENT)),
    "break-stream": Job(steps_per_epoch=3, loader=lambda: DataLoader(StaysAtItsEnd(20), 2)),
    "skips-always": Job(skips_always=True),
    "skips-always-seedable": Job(skips_always=True, is_seedable=True, loader=lambda: shuffled(num_workers=1)),
    "skips-always-stream": Job(skips_always=True, loader=lambda: DataLoader(StatefulLines(8 * RANKS), 2)),
    "peek-first": Job(peeks_at_the_start=True),
    "peek-first-stateful": Job(peeks_at_the_start=True, is_stateful=True),
    "peeks": Job(peeks_at_each_step=True),
    "peeks-stateful": Job(peeks_at_each_step=True, is_stateful=True),
    "evaluates": Job(evaluates=True),
    "evaluates-stateful": Job(evaluates=True, is_stateful=True),
    "padding": Job(loader=lambda: DataLoader(StatefulLines(4 * RANKS + 1), 2)),
    "buffer": Job(is_stateful=True, loader=shuffled_hugging_face_stream),
}


def check_every_step(*names):
    for name in names:
        job = JOBS[name]
        whole, starts = job.fit(name), job.starts
        for steps, start in starts:
            if start[2] or not job.peeks_at_the_start:  # between epochs, that is one more pass than before
                assert job.fit(None, start) == whole[steps:], start


def is_accelerates_own(job, start, words):
    with without_steadyloader():
        plain = job.fit(None, start)
    with warnings_given() as given:
        assert job.fit(None, start) == plain
    assert len(given) == 1 and words in given[0], given


def check_other_ways_to_skip():
    Job().fit("saved")
    is_accelerates_own(Job(skips_by_itself=True), ("saved-0-2", 0, 2), "was not asked to skip")
    is_accelerates_own(Job(), ("saved-0-2", 0, 1), "is to skip 1")


def check_the_checkpoint_after_an_inexact_resume():
    job = Job()
    job.fit("first")
    with warnings_given():
        whole, starts = job.fit("second", ("first-0-2", 0, 1)), job.starts
    for steps, start in starts:
        assert job.fit(None, start) == whole[steps:], start


def check_a_rollback():
    def rolled_back(job):
        job.prepare()
        for epoch in range(4):
            for number, batch in enumerate(job.batches):
                job.step(batch)
                if (epoch, number) == (0, 1):
                    job.accelerator.save_state("good")
                if (epoch, number) == (2, 1):
                    job.accelerator.load_state("good")
        return job.seen

    for job in (Job(is_seedable=True), Job()):
        with without_steadyloader():
            plain = rolled_back(job)
        assert rolled_back(job) == plain


def check_a_rollback_with_torchdata():
    """The loop that is open goes on, and the next one goes on from the checkpoint."""

    def indices():
        job = Job(is_stateful=True)
        job.prepare()
        for number, batch in enumerate(job.batches):
            job.step(batch)
            if number == 0:
                job.accelerator.save_state("good")
            if number == 1:
                job.accelerator.load_state("good")
        first = [[row[0] for row in rows] for rows, _ in job.seen]
        return first + [batch[:, 0].tolist() for batch in job.batches]

    with without_steadyloader():
        plain = indices()
    assert indices() == plain and len(plain) == 7


def check_a_loader_that_was_not_prepared():
    accelerator = accelerate.Accelerator(cpu=True)
    list(shuffled())
    accelerator.save_state("saved")
    with warnings_given() as given:
        accelerator.load_state("saved")
    assert len(given) == 1 and "accelerator.prepare" in given[0], given


STORED_JOBS = {
    "mid-epoch": (Job(), 2, (0, 2)),
    "left": (JOBS["break-stream"], 3, (1, 0)),
    "skipping": (JOBS["skips-always"], 2, (0, 2)),
}


def check_stored_rank_files():
    """Another machine may round the losses otherwise."""
    for name, (job, steps, place) in STORED_JOBS.items():
        whole, resumed = job.fit(), job.fit(None, (STORED / "rank-state-1" / name, *place))
        assert [batch for batch, _ in resumed] == [batch for batch, _ in whole[steps:]], name


if __name__ == "__main__":
    common.main(globals())
