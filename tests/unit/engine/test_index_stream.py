"""The indices between the sampler and the schedule."""

from hypothesis import given
from hypothesis import strategies as st

from steadyloader.engine.sampling.index_stream import IndexStream


@given(st.integers(1, 90), st.integers(1, 8), st.data())
def test_substitutes_come_from_the_sampler_whenever_they_are_asked_for(count, window, data):
    number = data.draw(st.integers(0, count - 1))

    def substitutes_and_rest(pulled):
        reader = IndexStream(iter([[i] for i in range(count)]), list, list, window)
        seen = [reader.pull()[1] for _ in range(min(pulled, count))]
        pages = [reader.substitutes(number, page) for page in range(12)]
        assert seen + [reader.pull()[1] for _ in range(count - len(seen))] == [[i] for i in range(count)]
        return pages

    pages = substitutes_and_rest(number + 1)
    assert pages == substitutes_and_rest(number + window)
    assert {key for page in pages for key in page or ()} <= set(range(count)) - {number}
