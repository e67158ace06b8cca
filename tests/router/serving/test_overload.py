"""Timeouts, probes, limits and untidy bodies, on one tiny server whose shard can be held still."""

import contextlib
import gzip
import http.client
import json
import re
import resource
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import zstandard

from tests.support.engines import engine_for, random_ids, sequence
from tests.support.server import SERVE, Server, sse_events, wait_for

TURNS = [{"role": "user", "content": "Hi"}]
PART = {"type": "text"}
COLD = {"temperature": 0}
BODIES = {
    "/generate_stream": {"inputs": "Hi", "parameters": {"max_new_tokens": 3}},
    "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 3, **COLD}},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3, **COLD},
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": 3, **COLD},
    "/v1/messages": {"messages": TURNS, "max_tokens": 3, "thinking": {}, "tool_choice": {}, **COLD},
    "/v1/responses": {"input": TURNS, "max_output_tokens": 3, "text": {"format": {}}, **COLD},
    "/api/chat": {"messages": TURNS, "options": {"num_predict": 3, **COLD}, "stream": False},
    "/api/generate": {"prompt": "Hi", "options": {"num_predict": 3, **COLD}, "stream": False},
    "/vertex": {"instances": [{"inputs": "Hi", "parameters": {"do_sample": False}}]},
    "/invocations": {"prompt": "Hi", "max_tokens": 3, **COLD},
}
# Otherwise glibc keeps about 20 MB of freed blocks for each thread that has tokenized a long prompt,
# and how many threads that is depends on timing. With this, the router's size is what it really holds.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(128 * 1024)}


@pytest.fixture(scope="module")
def strict(tiny_chat):
    flags = ["--queue-timeout", 2, "--request-timeout", 3, "--upload-timeout", 1, "--readiness-timeout", 1]
    flags += ["--shard-timeout", 60, "--payload-limit", 3_000_000, "--max-body-memory", 3_000_000]
    command = ("bash", "-c", 'ulimit -Sn 256; exec "$0" "$@"', *SERVE)
    with Server(tiny_chat, *flags, command=command, env=RETURN_FREED_MEMORY) as server:
        yield server
        assert "Traceback" not in server.log


def connect(server):
    url = httpx.URL(server.url)
    return socket.create_connection((url.host, url.port), timeout=20)


def test_a_stuck_shard_fails_readiness_but_not_liveness_and_requests_time_out(strict):
    (shard,) = strict.children("tokenloom_shard")
    long = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor() as pool, strict.http.stream("POST", "/v1/completions", json=long) as begun:
        chunks = begun.iter_text()
        first = next(chunks)
        shard.suspend()
        try:
            waiting = pool.submit(strict.post, "/v1/completions", prompt="Hi")
            wait_for(lambda: strict.http.get("/readyz").status_code == 503, 20)
            assert strict.http.get("/livez").status_code == 200
            assert (waiting.result().status_code, waiting.result().headers["retry-after"]) == (429, "1")
            error = sse_events(first + "".join(chunks))[-2]["error"]
            assert (error["code"], "--request-timeout of 3 s" in error["message"]) == (504, True)
        finally:
            shard.resume()
    wait_for(lambda: strict.http.get("/readyz").status_code == 200)
    strict.wait_until_idle()
    assert 'tgi_request_failure{err="overloaded"} 1.0' in strict.http.get("/metrics").text


def test_a_line_in_the_log_has_only_the_errors_that_the_client_saw(strict):
    def outcome_of(reply):
        return wait_for(lambda: re.search(rf"outcome=(\w+) .*{reply.headers['x-request-id']}", strict.log))[1]

    def num_timed_out():
        found = re.search(r'tgi_request_failure{err="overloaded"} (\S+)', strict.http.get("/metrics").text)
        return float(found[1]) if found else 0

    (shard,) = strict.children("tokenloom_shard")
    before = num_timed_out()
    record = {"content": '{"prompt": "Hi", "max_tokens": 1}', "headers": {"content-type": "application/jsonl"}}
    with ThreadPoolExecutor() as pool:
        shard.suspend()
        try:
            batch = pool.submit(strict.http.post, "/invocations", **record)  # it tries its line again
            stream = strict.post("/v1/responses", input="Hi", stream=True)
            wait_for(lambda: num_timed_out() >= before + 2)
        finally:
            shard.resume()
    assert "response.failed" in stream.text and outcome_of(stream) == "overloaded"
    assert "choices" in batch.result().json() and outcome_of(batch.result()) == "ok"
    wait_for(lambda: strict.http.get("/readyz").status_code == 200)


def test_stalled_and_trickling_uploads_time_out(strict):
    head = b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 1000\r\n"

    def upload(start, trickle=b""):
        with connect(strict) as connection:
            connection.sendall(start)
            connection.settimeout(0.1)
            for _ in range(200):
                with contextlib.suppress(TimeoutError):
                    return connection.recv(1000)
                connection.sendall(trickle)
        return b""

    with ThreadPoolExecutor(5) as pool:
        starts = [(b"",), (head,), (head + b"X: ", b"x"), (head + b"\r\n{",), (head + b"\r\n{", b" ")]
        for reply in pool.map(lambda start: upload(*start), starts):
            assert reply.startswith(b"HTTP/1.1 408") and b"--upload-timeout" in reply


def test_a_slow_but_steady_upload_does_not(strict):
    def parts():
        for _ in range(15):
            time.sleep(0.1)
            yield b" " * 2000
        yield b'{"inputs": "Hi"}'

    assert strict.http.post("/generate", content=parts()).status_code == 200


def test_endless_headers_are_refused(strict):
    with connect(strict) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"x" * 2**17)
        assert connection.recv(1000).startswith(b"HTTP/1.1 431")


def test_endless_trailers_are_refused(strict):
    with connect(strict) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n" + b"a:\r\n" * 38_000)
        assert connection.recv(1000).startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize(("num_sent", "num_answered"), [(20, 21), (1000, 65)])
def test_pipelined_requests_are_bounded(strict, num_sent, num_answered):
    with connect(strict) as connection, connection.makefile("rb") as replies:
        connection.sendall(b"GET /livez HTTP/1.1\r\n\r\n" * num_sent + b"GET /livez HTTP/1.0\r\n\r\n")
        assert replies.read().count(b"HTTP/1.1 200") == num_answered


def test_pipelined_requests_share_a_bounded_memory(strict):
    shard = strict.children("tokenloom_shard")[0]
    first = json.dumps(BODIES["/v1/completions"]).encode()
    with connect(strict) as connection, connection.makefile("rb") as replies:
        shard.suspend()  # so that all the others wait behind the first
        try:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(first), first))
            connection.sendall((b"GET /livez HTTP/1.1\r\n" + b"a:\r\n" * 4000 + b"\r\n") * 6)
            connection.sendall(b"GET /livez HTTP/1.0\r\n\r\n")
            time.sleep(0.3)
        finally:
            shard.resume()
        assert replies.read().count(b"HTTP/1.1 200") == 3


@pytest.mark.parametrize(
    ("head", "statuses"),
    [
        (b"POST /nope HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c", [b"404", b"405"]),
        (b"GET /livez HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket", [b"200", b"405"]),
        (b"CONNECT /nope HTTP/1.1", [b"404"]),
    ],
)
def test_a_body_is_never_taken_for_a_request(strict, head, statuses):
    body = b"\r\n" * 10_000 + b"GET /version HTTP/1.1\r\n\r\n"
    with connect(strict) as connection, connection.makefile("rb") as replies:
        request = b"%b\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), body)
        connection.sendall(request + b"GET /generate HTTP/1.0\r\n\r\n")
        assert re.findall(rb"HTTP/1.1 (\d+)", replies.read()) == statuses


def test_a_trailer_is_not_taken_for_a_header(strict):
    body = json.dumps(BODIES["/v1/completions"]).encode()
    with connect(strict) as connection:
        head = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
        connection.sendall(head + b"%x\r\n%b\r\n0\r\nContent-Encoding: br\r\n\r\n" % (len(body), body))
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")


def test_bodies_share_a_bounded_memory(strict):
    def status():
        return strict.http.post("/generate", content=b" " * 1_500_000).status_code

    def status_beside_a_hog():  # which may lose the race for the memory, so each try has its own
        with connect(strict) as hog:
            hog.sendall(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 3000000\r\n\r\n" + b" " * 2_000_000)
            time.sleep(0.2)
            return status()

    wait_for(lambda: status_beside_a_hog() == 429, 20)
    wait_for(lambda: status() == 422, 20)


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress), ("zstd", zstandard.compress)]
)
def test_compressed_bodies(strict, encoding, compress):
    def post(content):
        return strict.http.post("/v1/completions", content=content, headers={"content-encoding": encoding})

    body = json.dumps(BODIES["/v1/completions"] | {"padding": list(range(100_000))}).encode()
    expected = strict.http.post("/v1/completions", content=body).json()["choices"]
    packed = compress(body)
    for content in (packed, iter([packed[:5], packed[5:]]), compress(body[:9]) + compress(body[9:])):
        assert post(content).json()["choices"] == expected
    for content, status, named in [
        (compress(b" " * 3_000_001), 413, "3000000 bytes"),
        (compress(b"") * 10_001, 413, "10000"),
        (packed[:-2], 400, "cut short"),
        (body, 400, f"not valid {encoding.lower()}"),
    ]:
        reply = post(content)
        assert (reply.status_code, named in reply.text) == (status, True), reply.text


def test_an_unknown_encoding_is_named(strict):
    reply = strict.http.post("/generate", content=b"{}", headers={"content-encoding": "br"})
    assert (reply.status_code, reply.headers["accept-encoding"]) == (415, "gzip, deflate, zstd")
    assert "'br'" in reply.json()["error"]


@pytest.mark.parametrize(
    ("encoding", "pack"), [("UTF-8", bytes), ("application/json", bytes), ("identity, gzip", gzip.compress)]
)
def test_what_names_no_compression_is_ignored(strict, encoding, pack):
    body = pack(json.dumps(BODIES["/v1/completions"]).encode())
    assert strict.http.post("/v1/completions", content=body, headers={"content-encoding": encoding}).status_code == 200


def test_a_compressed_body_counts_as_its_expanded_size(strict):
    def status_beside_a_hog():
        with connect(strict) as hog:
            hog.sendall(b"POST /generate HTTP/1.1\r\nContent-Encoding: gzip\r\nContent-Length: 99999\r\n\r\n")
            hog.sendall(gzip.compress(b" " * 2_000_000))
            time.sleep(0.2)
            return strict.http.post("/generate", content=b" " * 1_500_000).status_code

    wait_for(lambda: status_beside_a_hog() == 429, 20)
    wait_for(lambda: strict.http.post("/generate", content=b" " * 3_000_000).status_code == 422, 20)


def test_an_offer_to_upgrade_is_declined_and_the_body_is_read(strict):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    body = json.dumps(BODIES["/v1/completions"]).encode()
    expected = strict.http.post("/v1/completions", content=body).json()["choices"]
    requests = [(body, offer), (iter([body[:5], body[5:]]), offer), (body + b" " * 10**6, offer), (body, {})]
    requests.append((body, offer | {"Connection": "Upgrade, close"}))
    with contextlib.closing(http.client.HTTPConnection(strict.url.removeprefix("http://"), timeout=20)) as connection:
        connection.connect()
        connection.auto_open = False  # all of them must fit on the one connection
        for content, headers in requests:
            connection.request("POST", "/v1/completions", content, headers)
            assert json.load(connection.getresponse())["choices"] == expected
    with connect(strict) as connection:  # the body comes in one packet with the headers
        head = b"POST /v1/completions HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\nContent-Length: %d\r\n\r\n"
        connection.sendall(head % len(body) + body)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
    assert "upgrade" not in strict.log.lower()


@pytest.mark.parametrize(("method", "path", "status"), [("GET", "/nope", 404), ("GET", "/generate", 405)])
def test_an_unknown_route_is_not_called_bad_input(strict, method, path, status):
    reply = strict.http.request(method, path)
    assert (reply.status_code, reply.json()["error"]) == (status, f"This server has no route {method} {path}")


@pytest.mark.parametrize("path", ["/adapters/a%0Ab", "/v1/models/a%0Ab", "/models/nope"])
def test_a_path_that_matches_no_route_has_the_error_shape_of_its_neighbours(strict, path):
    reply = strict.http.delete(path)
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, 404)


@pytest.mark.parametrize("is_pipelined", [False, True])
def test_closing_the_connection_ends_the_handler(strict, is_pipelined):
    def num_left():  # 499 is counted for a request that got no answer at all
        prefix = 'tokenloom_http_requests_total{route="/v1/completions",status="499"}'
        lines = strict.http.get("/metrics").text.splitlines()
        return sum(float(line.removeprefix(prefix)) for line in lines if line.startswith(prefix))

    def failures():
        lines = strict.http.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith("tgi_request_failure") and "dropped" not in line]

    left_before = num_left()
    failures_before = failures()
    with strict.raw_post("/v1/completions", prompt="Hi", n=64, max_tokens=2000, ignore_eos=True) as connection:
        wait_for(lambda: strict.load()["open_sequences"])
        if is_pipelined:
            connection.sendall(b"GET /livez HTTP/1.1\r\n\r\n")
            time.sleep(0.1)
    wait_for(lambda: num_left() == left_before + 1, 10)
    assert failures() == failures_before  # it was not --request-timeout that ended it
    strict.wait_until_idle()


def test_the_inherited_limit_on_open_files_is_raised(strict):
    soft, hard = strict.children("tokenloom_router")[0].rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard == resource.getrlimit(resource.RLIMIT_NOFILE)[1]


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/v1/completions", {"prompt": "Hi", "n": 2**31 - 1}, 400, "`n` makes 2147483647 sequences; the limit is 4096"),
        ("/v1/completions", {"prompt": ["Hi"] * 4097}, 400, "`prompt` makes 4097"),
        ("/generate", {"text": "Hi", "sampling_params": {"n": 10**9}}, 400, "the limit is 4096"),
        ("/generate", {"inputs": "Hi", "parameters": {"best_of": 10**9}}, 422, "`best_of` must be at most 16"),
        ("/v1/completions", {"prompt": "Hi", "stop": ["x"] * 65}, 400, "`stop` may have 64"),
        ("/v1/completions", {"prompt": "Hi", "stop": "x" * 1001}, 400, "1 to 1000 characters"),
        ("/v1/completions", {"prompt": "x" * 2_000_000}, 400, "maximum context length"),
        ("/v1/completions", {"prompt": "Hi", "extra": "{" * 1_000_001}, 413, "1000000 opening brackets"),
        ("/v1/completions", {"prompt": "Hi", **{f"k{i}": 0 for i in range(100_000)}}, 200, "text_completion"),
        ("/v1/completions", {"prompt": "Hi", "custom_labels": dict.fromkeys(range(40_000))}, 400, "32768 keys"),
        ("/v1/completions", {"prompt": "Hi", "guided_json": {"enum": [1] * 1_000_002}}, 413, "1000000 values"),
        ("/v1/chat/completions", {"messages": [{"role": "", "content": [PART] * 40_000}]}, 400, "32768 items"),
        ("/v1/chat/completions", {"messages": [{"role": "", "content": [PART] * 30_000}] * 5}, 400, "131072"),
        ("/generate", {"text": "Hi", "custom_labels": {"a": "x" * 257}}, 400, "custom_labels.a"),
        ("/open_session", {"capacity_of_str_len": 1, "session_id": "x" * 257}, 400, "session_id"),
        ("/v1/load_lora_adapter", {}, 403, "--admin-key"),
        ("/update_weights_from_disk", {}, 403, "--admin-key"),
    ],
    ids=range(17),
)
def test_limits(strict, path, body, status, named):
    reply = strict.post(path, **body)
    assert (reply.status_code, named in reply.text) == (status, True), reply.text


@pytest.mark.parametrize("ending", ['"}', ""], ids=["too long", "cut short"])
def test_refused_bodies_are_not_kept(strict, ending):
    (router,) = strict.children("tokenloom_router")
    body = '{"prompt": "' + "x" * 2_000_000 + ending
    sizes = []
    for _ in range(25):
        assert strict.http.post("/v1/completions", content=body).status_code == 400
        sizes.append(router.memory_info().rss)
    assert max(sizes) < sizes[0] + 25_000_000  # the peak, since a garbage collection may come at any point


def with_nulls(value, names):
    if isinstance(value, list):
        return [with_nulls(item, names) for item in value]
    if isinstance(value, dict):
        return dict.fromkeys(names) | {name: with_nulls(item, names) for name, item in value.items()}
    return value


@pytest.mark.parametrize("path", BODIES)
def test_bodies_as_people_save_them(strict, path):
    def answer(content):
        reply = strict.http.post(path, content=content)
        assert reply.status_code == 200, reply.text
        data = sse_events(reply.text)[-1] if path == "/generate_stream" else reply.json()
        keys = ["generated_text", "text", "choices", "content", "predictions", "message", "response"]
        text = next(filter(None, map(data.get, keys)), None)
        return data["output"][0]["content"] if "output" in data else text

    schemas = strict.http.get("/openapi.json").json()["components"]["schemas"].values()
    names = {name for schema in schemas for name in schema.get("properties", [])}
    text = "\r\n\r\n" + json.dumps(BODIES[path], indent=1).replace("\n", "\r\n\r\n") + "\r\n"
    assert (clean := answer(json.dumps(BODIES[path])))
    assert answer(text.encode("utf-8-sig")) == answer(json.dumps(with_nulls(BODIES[path], names))) == clean
    assert answer(text.replace("Hi", "Hi \\ud83e")) == answer(text.replace("Hi", "Hi \ufffd"))
    for content in (text.encode("utf-16"), text.encode("utf-16-le"), text.replace("Hi", "Hé").encode("cp1252")):
        reply = strict.http.post(path, content=content)
        assert (reply.status_code in (400, 422), "UTF-8" in reply.text) == (True, True)


def test_json_lines_as_people_save_them(strict):
    line = json.dumps(BODIES["/invocations"])
    content = f"\r\n{line}\r\n \r\n{line}\r\n\r\n".encode("utf-8-sig")
    reply = strict.http.post("/invocations", content=content, headers={"content-type": "application/jsonlines"})
    clean = strict.post("/invocations", **BODIES["/invocations"]).json()["choices"]
    assert [json.loads(one)["choices"] for one in reply.text.splitlines()] == [clean] * 2


def test_streams_get_a_token_in_every_step_of_a_long_prefill(tiny):
    engine = engine_for(tiny, max_batch_prefill_tokens=64)
    requests = [sequence(random_ids(8, seed), new=100) for seed in range(3)] + [sequence(random_ids(1500, 9))]
    for id_, request in enumerate(requests):
        request.id = id_
    requests[-1].priority = 5
    engine.add("test", requests[:-1])
    engine.step()
    engine.add("test", requests[-1:])
    steps = [{output.id for output in engine.step()["test"] if output.tokens} for _ in range(24)]
    assert steps == [{0, 1, 2}] * 23 + [{0, 1, 2, 3}]
