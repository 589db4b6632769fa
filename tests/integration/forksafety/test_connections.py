"""Workers do not read each other's replies on a connection that the trainer opened, with real clients."""

import contextlib
import logging.handlers
import multiprocessing
import os
import socket
from pathlib import Path

import pytest
import servers
from support import Times, free_port, kill, outline, raised_by, run_script, wait_for
from torch.utils.data import IterableDataset, get_worker_info

from steadyloader import DataLoader


@pytest.fixture
def port():
    with servers.serving(servers.Objects) as port:
        yield port


class Remote:
    def __init__(self, read, size=240):
        self.read, self.size = read, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.read(index)


class RemoteStream(Remote, IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return (self.read(index) for index in range(info.id, self.size, info.num_workers))


def values(loader):
    return [int(value) for batch in loader for value in batch]


POOLED = {
    "requests": """
        import requests
        client = requests.Session()
        client.trust_env = False
        read = lambda index: client.get(f"{url}/{index}", timeout=20).content
    """,
    "httpx": """
        import httpx
        client = httpx.Client(trust_env=False)
        read = lambda index: client.get(f"{url}/{index}", timeout=20).content
    """,
    "aiohttp": """
        import aiohttp, asyncio, atexit, selectors
        loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        async def connect(): return aiohttp.ClientSession()
        async def get(index):
            async with client.get(f"{url}/{index}") as response: return await response.read()
        client = loop.run_until_complete(connect())
        atexit.register(lambda: loop.run_until_complete(client.close()))
        read = lambda index: loop.run_until_complete(get(index))
    """,
    "boto3": """
        import boto3, botocore.config
        client = boto3.client("s3", endpoint_url=url, config=botocore.config.Config(proxies={}))
        read = lambda index: client.get_object(Bucket="bucket", Key=str(index))["Body"].read()
    """,
}


@pytest.mark.parametrize("library", POOLED)
def test_a_pooled_client_connects_anew_in_each_worker(library, port):
    pytest.importorskip(library)
    script = f"""
        from torch.utils.data import DataLoader
        url = "http://127.0.0.1:{port}"
        {POOLED[library]}
        class Objects:
            def __len__(self): return 240
            def __getitem__(self, index): return int(read(index))

        assert Objects()[7] == 7
        loader = DataLoader(Objects(), 8, num_workers=4)
        for _ in range(2):
            assert [int(value) for batch in loader for value in batch] == list(range(240))
            assert Objects()[9] == 9
    """
    assert run_script(script, env={**servers.OFFLINE_AWS, "PYTHONWARNINGS": "ignore"}) == (0, "")


def ask(link, index):
    """As such code is often written: at the connection's end it loops for ever."""
    link.sendall(b"GET /%d HTTP/1.1\r\n\r\n" % index)
    reply = b""
    while len(reply.partition(b"\r\n\r\n")[2]) < 32:
        reply += link.recv(4096)
    return int(reply[-32:])


@pytest.mark.parametrize("kind", [Remote, RemoteStream])
def test_any_other_connection_stays_shared_with_a_warning(kind, port):
    def read(index):
        with lock:
            return ask(link, index)

    with socket.create_connection(("127.0.0.1", port)) as link:
        lock = multiprocessing.Lock()
        loader = DataLoader(kind(read, 48), 4, num_workers=2, on_bad_sample="skip")
        assert sorted(values(loader)) == sorted(values(loader)) == list(range(48))
    assert outline(loader) == [("shared-handle", "warned", None)]
    assert loader.incidents[0].evidence["peers"] == [f"127.0.0.1:{port}"]


def time_out():
    raise TimeoutError


@pytest.mark.parametrize("fault", [kill, time_out])
def test_no_new_worker_takes_over_a_shared_connection_in_the_middle_of_a_request(fault, port):
    def read(index):
        link.sendall(b"GET /%d HTTP/1.1\r\n\r\n" % (index == 30))
        if index == 20:
            fuse()
        return int(replies.read(size)[-32:])

    with socket.create_connection(("127.0.0.1", port)) as link, link.makefile("rb") as replies:
        link.sendall(b"GET /0 HTTP/1.1\r\n\r\n")
        fuse, size = Times(fault), len(link.recv(4096))
        incident, text = raised_by(DataLoader(Remote(read, 40), 4, num_workers=1))
    assert incident.cause == "state-lost" and "late reply" in text


def test_worker_init_fn_may_use_the_connection(port):
    def set_up(worker):
        with lock:
            assert ask(link, worker) == worker

    with socket.create_connection(("127.0.0.1", port)) as link:
        lock = multiprocessing.Lock()
        assert values(DataLoader(range(8), 2, num_workers=2, worker_init_fn=set_up)) == list(range(8))


def test_a_connection_that_the_dataset_holds_and_does_not_use_gets_no_warning(port):
    with socket.create_connection(("127.0.0.1", port)) as link:
        dataset = Remote(int, 40)
        dataset.link, dataset.size = link, ask(link, 40)
        loader = DataLoader(dataset, 4, num_workers=2)
        assert values(loader) == list(range(40)) and not loader.incidents


def test_a_worker_has_no_more_descriptors_for_the_trainers_connections():
    def count(index):
        return len(os.listdir("/proc/self/fd"))

    with socket.create_server(("127.0.0.1", 0), backlog=64) as server, contextlib.ExitStack() as stack:
        before = max(values(DataLoader(Remote(count, 2), num_workers=2)))
        for _ in range(50):
            stack.enter_context(socket.create_connection(server.getsockname()))
        assert max(values(DataLoader(Remote(count, 2), num_workers=2))) == before + 50


def test_a_response_that_is_being_read_is_left_to_a_lone_worker(port):
    requests = pytest.importorskip("requests")
    with requests.Session() as session:
        session.trust_env = False
        with session.get(f"http://127.0.0.1:{port}/7", stream=True) as response:
            peer = Remote(lambda index: response.raw._connection.sock.getpeername()[1], 1)
            assert values(DataLoader(peer, num_workers=1)) == [port]


def test_a_lone_workers_replacement_does_not_read_the_reply_that_was_left(port):
    requests = pytest.importorskip("requests")
    fuse = Times(kill)

    def read(index):
        with session.get(f"http://127.0.0.1:{port}/{index}", stream=True) as response:
            if index == 5:
                response.raw._connection.sock.sendall(b"GET /999 HTTP/1.1\r\n\r\n" * (not fuse.path.exists()))
                fuse()
            return int(response.content)

    with requests.Session() as session:
        session.trust_env = False
        read(0)
        assert values(DataLoader(Remote(read, 12), 2, num_workers=1)) == list(range(12))


@pytest.mark.parametrize("size", [10, 1 << 20], ids=["short", "more than a buffer"])
def test_a_loggers_connection_loses_nothing(size):
    def read(index):
        with lock:
            handler.send(b"<%d>" % index + b"." * size)
        return index

    with (
        servers.serving(servers.Log) as port,
        contextlib.closing(handler := logging.handlers.SocketHandler("127.0.0.1", port)),
    ):
        lock = multiprocessing.Lock()
        read(99)
        loader = DataLoader(Remote(read, 8), 2, num_workers=2)
        assert values(loader) == list(range(8)) and not loader.incidents
        wait_for(lambda: Path("received").read_bytes().count(b".") == 9 * size)
    assert all(b"<%d>" % index in Path("received").read_bytes() for index in range(8))


@pytest.fixture
def database():
    if not servers.postgres_folder():
        pytest.skip("needs PostgreSQL's server")
    with servers.postgres(free_port()) as addresses:
        yield addresses


def test_a_database_drivers_connection_is_named(database):
    psycopg = pytest.importorskip("psycopg")

    def read(index):
        with lock:
            return connection.execute("select %s::int", [index], prepare=False).fetchone()[0]

    for address, peer in zip(database, ["127.0.0.1:", ".s.PGSQL."], strict=True):
        with psycopg.connect(address, autocommit=True) as connection:
            lock = multiprocessing.Lock()
            loader = DataLoader(Remote(read, 40), 4, num_workers=2)
            assert values(loader) == list(range(40))
            assert [peer in incident.summary for incident in loader.incidents] == [True]
