"""Nothing outlives its request: threads, memory, rows and places in the queue all come back."""

import http.server
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving import chat_folder, eventually, photograph, planted, served, user

ROUTE = "/v1/chat/completions"
HELLO = [user("Hello")]
FLOOD = {"messages": HELLO, "stream": True, "n": 4, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
WATCHING = """
from optimum_ext.server import connections, input_images
connections.STALL_SECONDS = float(os.environ["STALL_SECONDS"])
open_media, at_once = input_images.open_media, []
def watched(files, config):
    at_once.append(files)
    print("decoding", len(at_once), flush=True)
    time.sleep(0.2 * len(files.images))
    at_once.remove(files)
    if len(files.images) == 3:
        raise MemoryError
    return open_media(files, config)
input_images.open_media = watched
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_folder(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def host():
    """An image host that is busy for a while at /soon, for long at /late, and never ends its headers at /stall."""
    released, visits = threading.Event(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)
            if self.path == "/stall":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nA")
                released.wait()
                return
            self.send_response(503)
            self.send_header("Retry-After", "100" if self.path == "/soon" else "3000")
            self.end_headers()

        def log_message(self, *_):
            pass

    host = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    host.address, host.visits = f"127.0.0.1:{host.server_port}", visits
    threading.Thread(target=host.serve_forever, daemon=True).start()
    yield host
    released.set()
    host.shutdown()


@pytest.fixture(scope="module")
def server(folder, host, tmp_path_factory):
    flags = ["--max_batch_size", 4, "--max_queue", 0, "--max_pixels", 1000, "--max_input_bytes", 20_000]
    script = planted(tmp_path_factory.mktemp("script"), WATCHING)
    with served(folder, *flags, "--allowed_image_hosts", host.address, script=script, STALL_SECONDS="2") as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("path", ["/soon", "/stall"])
def test_a_download_ends_when_its_client_hangs_up(path, server, host):
    with server.send(ROUTE, {"messages": [user("a", f"http://{host.address}{path}")]}):
        eventually(lambda: path in host.visits and server.metrics()["downloads"] == 1)
    eventually(lambda: server.metrics()["downloads"] == 0, 20)


def test_a_host_that_asks_for_a_long_wait_is_given_up_at_once(server, host):
    with pytest.raises(openai.BadRequestError, match="503"):
        server.answer([user("a", f"http://{host.address}/late")], 1)
    assert host.visits.count("/late") == 1


def test_stalled_uploads_hold_no_place(server):
    stalled = [server.send(ROUTE, {"messages": HELLO}, sent_bytes=10) for _ in range(9)]
    eventually(lambda: server.metrics()["upload_bytes"] == 90)
    assert server.chat(HELLO, max_tokens=1).choices
    for connection in stalled:
        connection.close()
    eventually(lambda: server.metrics()["upload_bytes"] == 0)


def test_large_images_take_turns_and_a_lack_of_memory_is_named(server):
    with ThreadPoolExecutor(3) as clients:
        assert all(clients.map(lambda side: server.chat([user("a", photograph(30, side))], max_tokens=1), (20, 21, 22)))
    assert "decoding 2" not in server.log.read_text()
    with pytest.raises(openai.InternalServerError, match="503.*too little memory"):
        server.answer([user("a", *[photograph(4, 4)] * 3)], 1)
    eventually(lambda: not (now := server.metrics())["input_bytes"] and not now["decoding_pixels"])


def test_images_wait_while_other_requests_hold_too_many_and_text_does_not(server):
    holder = server.send(ROUTE, FLOOD | {"messages": [user("a", photograph(), photograph(20, 20))]}, SO_RCVBUF=1024)
    held = eventually(lambda: server.metrics()["input_bytes"])
    with ThreadPoolExecutor(1) as client:
        waiting = client.submit(server.answer, [user("a", photograph())], 1)
        assert server.chat(HELLO, max_tokens=1).choices and server.metrics()["input_bytes"] == held > 20_000
        assert not waiting.done()
        holder.close()
        waiting.result()


def test_a_client_that_stops_reading_or_sends_nothing_is_cut_off(server):
    with server.send(ROUTE, FLOOD, SO_RCVBUF=1024), socket.create_connection(("127.0.0.1", server.port), 30) as mute:
        eventually(lambda: server.metrics()["open_requests"] == 1)
        eventually(lambda: server.metrics()["open_requests"] == 0)
        assert mute.recv(1) == b""


def test_after_sigterm_open_requests_get_a_stated_time(folder, host):
    flags = ["--shutdown_timeout", 0.5, "--allowed_image_hosts", host.address]
    with served(folder, *flags) as server, server.send(ROUTE, FLOOD, SO_RCVBUF=1024):
        fetching = server.send(ROUTE, {"messages": [user("a", f"http://{host.address}/stall")]})
        stream = server.chat(HELLO, stream=True, n=8, extra_body={"ignore_eos": True})
        server.process.send_signal(signal.SIGTERM)
        with fetching, pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(30) == 0


def test_an_image_stops_when_its_client_hangs_up(pipeline_folder, tmp_path):
    slow = """
from optimum_ext.server.images.worker import ImageWorker
stop = ImageWorker._stop_if_abandoned
ImageWorker._stop_if_abandoned = lambda *given: print("step", flush=True) or time.sleep(0.05) or stop(*given)
"""
    asked = {"prompt": "a", "size": "16x16", "seed": 0, "num_inference_steps": 2}
    with served(pipeline_folder("sd"), script=planted(tmp_path, slow)) as server:
        first = server.post("/v1/images/generations", json=asked).json()["data"]
        with server.send("/v1/images/generations", {**asked, "num_inference_steps": 200}):
            eventually(lambda: server.log.read_text().count("step\n") > 4)
        assert server.post("/v1/images/generations", json=asked).json()["data"] == first
        assert server.log.read_text().count("step\n") < 150
