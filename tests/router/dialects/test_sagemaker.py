"""boto3's runtime client, through a stand-in for SageMaker's front door."""

import json
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest

from tests.support.server import COMMAND, Server, sse_events

SCRIPT = """
def custom_sagemaker_ping_handler(request):
    return {"status": "mine"}

async def custom_sagemaker_invocation_handler(request):
    if request.headers.get("content-type") == "text/plain":
        return await request.state.default_handler({"prompt": (await request.body()).decode(), "max_tokens": 2})
    return await request.state.default_handler()
"""
CHAT = {"model": "anything", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "seed": 1}


def payload_part(data):
    """One message of AWS's event stream."""
    fields = [(b":message-type", b"event"), (b":event-type", b"PayloadPart")]
    headers = b"".join(
        bytes([len(name)]) + name + b"\7" + struct.pack(">H", len(value)) + value for name, value in fields
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + data
    return message + struct.pack(">I", zlib.crc32(message))


@pytest.fixture(scope="module")
def container(tiny_chat, tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "handlers.py"
    script.write_text(SCRIPT)
    env = {
        "SAGEMAKER_MODEL_PATH": str(tiny_chat),
        "SAGEMAKER_BIND_TO_PORT": "0",
        "SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true",
        "SM_VLLM_HOST": "127.0.0.1",
        "SM_VLLM_MAX_MODEL_LEN": "512",
        "SM_VLLM_TRUST_REMOTE_CODE": "true",
        "CUSTOM_SCRIPT_FILENAME": str(script),
    }
    with Server(command=[COMMAND, "serve"], env=env) as server:
        yield server


@pytest.fixture(scope="module")
def client(container):
    class FrontDoor(BaseHTTPRequestHandler):
        def do_POST(self):
            passed = {
                k: v for k, v in self.headers.items() if k.lower().startswith(("content-type", "x-amzn-sagemaker"))
            }
            body = self.rfile.read(int(self.headers["content-length"]))
            reply = container.http.post("/invocations", content=body, headers=passed)
            body, headers = reply.content, {k: v for k, v in reply.headers.items() if k.startswith("x-amzn")}
            if reply.status_code != 200:
                error = {"OriginalStatusCode": reply.status_code, "OriginalMessage": reply.text}
                body, headers = json.dumps(error).encode(), {"x-amzn-errortype": "ModelError"}
            elif self.path.endswith("response-stream"):
                body = b"".join(payload_part(body[i : i + 50]) for i in range(0, len(body), 50))
            self.send_response(200 if reply.status_code == 200 else 424)
            for header in (headers | {"content-length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), FrontDoor) as door:
        threading.Thread(target=door.serve_forever, daemon=True).start()
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
        yield boto3.client("sagemaker-runtime", endpoint_url=f"http://127.0.0.1:{door.server_port}", **keys)
        door.shutdown()


def invoke(client, body, **options):
    return client.invoke_endpoint(EndpointName="e", Body=json.dumps(body), ContentType="application/json", **options)


def refusal(client, body, **options):
    with pytest.raises(client.exceptions.ModelError) as error:
        invoke(client, body, **options)
    return error.value.response["OriginalStatusCode"], error.value.response["OriginalMessage"]


def test_the_container_conventions(container):
    assert container.http.get("/info").json()["max_total_tokens"] == 512
    assert container.http.get("/ping").json() == container.http.post("/ping").json() == {"status": "mine"}
    assert container.http.get("/execution-parameters").json()["BatchStrategy"] == "MULTI_RECORD"
    plain = container.http.post("/invocations", content="Hi", headers={"content-type": "text/plain"})
    assert plain.json()["usage"]["completion_tokens"] == 2


def test_each_kind_gets_its_own_reply(client):
    bodies = ({"inputs": "Hi"}, {"text": "Hi"}, CHAT, {"prompt": "Hi"})
    tgi, sglang, chat, completion = (json.load(invoke(client, body)["Body"]) for body in bodies)
    assert (list(tgi[0]), "meta_info" in sglang) == (["generated_text"], True)
    assert (chat["object"], completion["object"]) == ("chat.completion", "text_completion")

    stream = client.invoke_endpoint_with_response_stream(EndpointName="e", Body=json.dumps(CHAT | {"stream": True}))
    *chunks, done = sse_events(b"".join(event["PayloadPart"]["Bytes"] for event in stream["Body"]).decode())
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    assert (text, done) == (chat["choices"][0]["message"]["content"], "[DONE]")


def test_errors(client, container):
    status, message = refusal(client, {"question": "Hi"})
    assert status == 400 and all(key in message for key in ("inputs", "input_ids", "messages", "prompt"))
    assert refusal(client, {"inputs": ""})[0] == 422
    adapter = {"x-amzn-sagemaker-adapter-identifier": "nope"}
    assert container.http.post("/invocations", json=CHAT, headers=adapter).status_code == 404


def test_stateful_sessions(client, server):
    id_, expiry = invoke(client, {"requestType": "NEW_SESSION"}, SessionId="NEW_SESSION")["NewSessionId"].split("; ")
    assert expiry.startswith("Expires=20")
    assert json.load(invoke(client, CHAT, SessionId=id_)["Body"])["choices"]
    assert json.load(invoke(client, CHAT, SessionId="NEW_SESSION")["Body"])["choices"]
    assert refusal(client, {"requestType": "CLOSE"})[0] == 424
    assert refusal(client, {"requestType": "CLOSE", "prompt": "Hi"}, SessionId=id_)[0] == 400
    assert invoke(client, {"requestType": "CLOSE"}, SessionId=id_)["ClosedSessionId"] == id_
    assert "session not found" in refusal(client, CHAT, SessionId=id_)[1]
    assert "not enabled" in server.post("/invocations", requestType="NEW_SESSION").text


def test_json_lines_as_an_editor_saves_them(container):
    records = [json.dumps({"prompt": [5] * n, "max_tokens": 1}) for n in range(1, 300)]
    body = "\r\n".join([*records, "{oops", '{"inputs": "a\u2028b"}', "", ""]).encode("utf-8-sig")
    reply = container.http.post("/invocations", content=body, headers={"content-type": "application/jsonlines"})
    *good, bad, tgi = map(json.loads, reply.content.splitlines())
    assert [line["usage"]["prompt_tokens"] for line in good] == list(range(1, 300))
    assert "not valid JSON" in bad["error"]["message"] and "generated_text" in tgi[0]
