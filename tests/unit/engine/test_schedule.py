"""Which worker makes which batch, and in what order they are handed over."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from steadyloader.engine.core.schedule import Answer, Batch, Schedule
from steadyloader.engine.protocol import StreamEnded
from steadyloader.engine.state.snapshots import StreamPosition, WorkerState


def schedule_for(workers, prefetch, in_order):
    return Schedule([WorkerState({})] * workers, workers * prefetch, in_order)


def simulate(schedule, indices, lengths, chance):
    """Workers answer in any order, and the queues are lost and rebuilt at any moment.

    A worker's state is how many batches it has made, taken from its queue alone.
    """
    schedule.start_epoch()
    numbered = enumerate(indices)

    def pull(leaving=None):
        for number, index in itertools.islice(numbered, 1):
            assert schedule.assign(number, index, leaving) or lengths, "an index was dropped"

    for _ in range(schedule.window):
        pull()
    delivered = []
    while schedule.tasks:
        assert len(schedule.tasks) <= schedule.window
        busy = [queue for queue in schedule.queues if queue.pending]
        if chance.random() < 0.1:
            for queue in schedule.queues:
                queue.pending.clear()
            schedule.rebuild()
        elif (task := schedule.ready()) and (not busy or chance.random() < 0.5):
            pull(leaving=task)
            schedule.hand_over(task)
            if isinstance(task.answer.result, Batch):
                delivered.append((task.worker, task.answer.result.data, task.index))
                assert schedule.queues[task.worker].handed_over.states == {"made": delivered[-1][1] + 1}
        else:
            queue = chance.choice(busy)
            made = queue.state.states.get("made", 0)
            if lengths and made == lengths[queue.id]:
                ended = StreamPosition(schedule.epoch, None, {}, ended=True)
                schedule.settle(queue.id, Answer(StreamEnded(), queue.state._replace(stream=ended)))
            else:
                schedule.settle(queue.id, Answer(Batch(made), WorkerState({"made": made + 1})))
    return delivered


chances = st.randoms(use_true_random=True)
prefetches = st.integers(1, 4)


@settings(max_examples=200)
@given(st.integers(1, 5), prefetches, st.integers(0, 40), chances)
def test_batch_k_is_made_by_worker_k_mod_n_and_comes_in_order(workers, prefetch, count, chance):
    delivered = simulate(schedule_for(workers, prefetch, in_order=True), range(count), None, chance)
    assert delivered == [(k % workers, k // workers, k) for k in range(count)]


@settings(max_examples=200)
@given(st.integers(1, 5), prefetches, st.integers(0, 40), chances)
def test_out_of_order_every_batch_comes_once(workers, prefetch, count, chance):
    delivered = simulate(schedule_for(workers, prefetch, in_order=False), range(count), None, chance)
    assert sorted(index for _, _, index in delivered) == list(range(count))


@settings(max_examples=300)
@given(st.lists(st.integers(0, 8), min_size=1, max_size=5), prefetches, st.booleans(), chances)
def test_streams_take_turns_until_each_ends(lengths, prefetch, in_order, chance):
    schedule = schedule_for(len(lengths), prefetch, in_order)
    delivered = [
        (made, worker) for worker, made, _ in simulate(schedule, itertools.repeat(None), lengths, chance)
    ]
    expected = sorted((made, worker) for worker, length in enumerate(lengths) for made in range(length))
    assert (delivered if in_order else sorted(delivered)) == expected
