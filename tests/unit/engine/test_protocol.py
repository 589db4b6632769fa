import pytest
import torch

from steadyloader.engine import protocol
from steadyloader.engine.state.snapshots import StreamStep
from steadyloader.transport.flat import Flat
from steadyloader.transport.packing import pack


@pytest.mark.parametrize(
    "message",
    [
        protocol.BatchRequest(1, 0, None, b"index", [3], protocol.FetchOverrides(frozenset({2}))),
        protocol.ReturnedSlabs([1, -3]),
        protocol.SubstituteKeys(None),
    ],
)
def test_a_request_arrives_as_its_own_type(message):
    decoded = protocol.decode_request(protocol.encode_request(message))
    assert (type(decoded), decoded) == (type(message), message)


@pytest.mark.parametrize(
    "content",
    [Flat(0, b"", []), pack({"x": torch.ones(2)}), protocol.AllSkipped(), protocol.StreamEnded()],
    ids=lambda content: type(content).__name__,
)
def test_a_reply_arrives_with_its_contents_own_type(content):
    reply = protocol.Reply(
        3, content, changed_states={"torch": b"state"}, stream_step=StreamStep(None, 7, 0.5)
    )
    decoded = protocol.decode_reply(protocol.encode_reply(reply))
    assert (type(decoded.content), type(decoded.stream_step), decoded) == (type(content), StreamStep, reply)
