"""/docs, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.router.http.pages.conftest import MARKUP
from tests.support.server import Server

UNFOLD_ALL = """async () => {
  for (let depth = 0; depth < 3; depth++) {
    for (const details of document.querySelectorAll("details")) details.open = true;
    while (document.querySelector("details[open] > summary:last-child")) await new Promise(requestAnimationFrame);
  }
}"""


def open_route(page, dialect, name):
    route = page.locator(f"#{dialect} .route", has=page.get_by_text(name, exact=True))
    route.locator("summary").first.click()
    return route


def try_out(route, body=None):
    if body:
        route.get_by_label("Body").fill(json.dumps(body))
    route.get_by_role("button", name="Send").click()


def test_it_loads_nothing_from_elsewhere_and_fits_a_phone(server, page):
    page.set_viewport_size({"width": 390, "height": 800})
    reply = page.goto(f"{server.url}/docs")
    assert reply.headers["content-security-policy"].startswith("default-src 'none'") and "://" not in reply.text()
    paths = server.http.get("/openapi.json").json()["paths"]
    expect(page.locator("nav a").first).to_have_text("OpenAI")
    shown = set(page.locator(".route > summary > code").all_text_contents())
    assert shown == {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    page.evaluate(UNFOLD_ALL)
    assert page.locator(".field").count() > 1000
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_field_shows_its_range_and_default(server, page):
    page.goto(f"{server.url}/docs")
    route = open_route(page, "openai", "POST /v1/completions")
    route.get_by_text("CompletionBody").click()
    facts = {"prompt": "required", "n": "default 1 · above 0, at most 4,096", "presence_penalty": "-2 to 2"}
    for name, expected in facts.items():
        expect(route.locator(f".field:has(> code:text-is('{name}')) > .facts")).to_contain_text(expected)
    route.get_by_text("Fields that are refused").click()
    expect(route).to_contain_text("best_of (unless 1)")


def test_the_example_suits_the_dialect_and_the_model(embedder, page):
    page.goto(f"{embedder.url}/docs")
    route = open_route(page, "sagemaker", "POST /invocations")
    try_out(route)
    expect(route.locator("pre")).to_contain_text('"embedding"')
    route = open_route(page, "sglang", "POST /generate")
    expect(route.get_by_label("Body")).to_have_value(re.compile("sampling_params"))
    expect(route.locator(".caveat")).to_contain_text("needs a model whose task is generate")


def test_a_second_send_replaces_a_stream_and_text_stays_text(server, page):
    page.goto(f"{server.url}/docs")
    route = open_route(page, "openai", "POST /v1/completions")
    endless = {"prompt": "Count", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    try_out(route, endless | {"request_id": "first"})
    expect(route.locator("pre")).to_contain_text("cmpl-first")
    try_out(route, {"prompt": "Hi", "guided_choice": [MARKUP], "max_tokens": 50, "echo": True})
    expect(route.locator("pre")).to_contain_text(MARKUP)
    server.wait_until_idle()
    assert json.loads(route.locator("pre").text_content())["choices"][0]["text"] == f"Hi{MARKUP}"
    assert page.locator("pre *").count() == 0

    try_out(route, endless)
    expect(route.locator("pre")).to_contain_text("data: ")
    route.get_by_role("button", name="Stop").click()
    expect(route.locator("output")).to_have_text("Stopped")
    server.wait_until_idle()


@pytest.mark.slow
def test_it_asks_for_the_key_and_says_when_the_server_is_gone(server, tiny_chat, page):
    with Server(tiny_chat, "--api-key", "sésame", "--admin-key", "root") as guarded:
        assert guarded.http.get("/docs").text == server.http.get("/docs").text  # so it says nothing of this server
        assert guarded.http.get("/openapi.json").status_code == 401
        page.goto(f"{guarded.url}/docs")
        expect(page.locator("#notice")).to_have_text("Enter the server's API key.")
        for key, notice in [("鍵", "The server does not accept this API key."), ("sésame", "")]:
            expect(page.locator(".route")).to_have_count(0)
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.locator("#notice")).to_have_text(notice)
        with page.expect_download() as download:
            page.click("#download")
        assert json.loads(download.value.path().read_text())["openapi"] == "3.1.0"

        route = open_route(page, "sglang", "POST /update_weight_version")
        try_out(route)
        expect(route.locator("output")).to_have_text("401 Unauthorized")
        page.fill("#key", "root")
        try_out(route)
        expect(route.locator("output")).to_have_text("200 OK")
        expect(route.locator("pre")).to_contain_text("v2")
    try_out(route)
    expect(route.locator("output")).to_have_text("The server cannot be reached.")
    expect(route.locator("pre")).to_be_empty()
