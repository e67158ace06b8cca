"""The playground, in Chromium."""

import math
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import Server

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=30_000)
MARKUP = '<img src=x onerror="document.title=1"><b>hi</b>'


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    """It fails on a script's error, or on anything that the page's policy had to block."""
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
    yield page
    page.close()
    assert not problems


def send(page, text, **settings):
    for name, value in settings.items():
        page.fill(f"[name={name}]", str(value))
    page.fill("#prompt", text)
    with page.expect_request("**/chat/completions") as sent:
        page.press("#prompt", "Enter")
    return sent.value.post_data_json


def test_a_chat_is_the_apis_with_its_probabilities(server, page):
    policy = page.goto(f"{server.url}/playground").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    page.fill("#system", "Be brief.")
    body = send(page, "Name a colour.", temperature=0.9, seed=3, top_k=20, max_tokens=6)
    expect(page.locator("small")).to_contain_text("tokens/s")
    expect(page.locator("#send")).to_be_visible()
    assert (body["temperature"], body["top_k"], body["messages"][0]["content"]) == (0.9, 20, "Be brief.")
    [choice] = server.post("/v1/chat/completions", **body | {"stream": False, "stream_options": None}).json()["choices"]
    assert page.text_content(".answer") == choice["message"]["content"]

    first, second = choice["logprobs"]["content"][:2]
    page.hover(".token")
    expect(page.locator("#odds .chosen")).to_contain_text(f"{100 * math.exp(first['logprob']):.1f}%")
    page.focus(".token")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#odds code").first).to_contain_text(second["top_logprobs"][0]["token"].strip())
    assert page.locator(".token").first.evaluate("e => getComputedStyle(e).backgroundColor") != "rgba(0, 0, 0, 0)"
    assert send(page, "Another.")["messages"][2] == {"role": "assistant", "content": choice["message"]["content"]}


def test_text_stays_text_on_a_phone(server, page):
    def force_the_answer(route):
        route.continue_(post_data=route.request.post_data_json | {"guided_choice": [MARKUP + "日本"]})

    page.set_viewport_size({"width": 360, "height": 640})
    page.route("**/chat/completions", force_the_answer)
    page.goto(f"{server.url}/playground")
    send(page, MARKUP + "W" * 80)
    expect(page.locator(".answer")).to_have_text(MARKUP + "日本")
    assert page.locator("#chat img, #chat b").count() == 0 and page.text_content(".user").startswith(MARKUP)
    assert page.evaluate("[document.body, document.getElementById('chat')].every(e => e.scrollWidth <= 360)")
    expect(page.locator("#system")).to_be_hidden()
    page.click("#toggle")
    expect(page.locator("#system")).to_be_visible()


def test_live_figures_stop_errors_and_a_new_chat(server, page):
    page.route("**/chat/completions", lambda r: r.continue_(post_data=r.request.post_data_json | {"ignore_eos": True}))
    page.goto(f"{server.url}/playground")
    send(page, "Count.", max_tokens=4000)
    expect(page.locator("#rate")).to_have_text(re.compile("^[1-9]"))
    assert page.text_content("#running") == "1" and page.evaluate("document.getElementById('meter').value") > 0
    page.click("#stop")
    expect(page.locator("small")).to_contain_text("stopped")
    server.wait_until_idle()

    send(page, "Too long", max_tokens=10**6)
    expect(page.get_by_role("alert")).to_contain_text("status 400")
    expect(page.locator("#prompt")).to_have_value("Too long")
    page.click("#new")
    assert len(send(page, "Hi", max_tokens=1)["messages"]) == 1
    expect(page.locator("article")).to_have_count(2)


@pytest.mark.slow
def test_the_key_is_asked_for(tiny_chat, page):
    with Server(tiny_chat, "--api-key", "sésame", "--admin-key", "root") as guarded:
        page.goto(f"{guarded.url}/playground")
        assert "sésame" not in page.content()
        page.fill("#key", "wrong")
        page.press("#key", "Tab")
        expect(page.get_by_role("alert")).to_contain_text("does not accept this API key")
        page.fill("#key", "sésame")
        send(page, "Hi", max_tokens=3)
        expect(page.locator("small")).to_contain_text("reached the token limit")
    send(page, "Still there?")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_a_model_that_cannot_chat_says_so(embedder, page):
    page.goto(f"{embedder.url}/playground")
    expect(page.locator("#chat")).to_have_attribute("data-hint", re.compile("cannot chat: its task is to embed"))
    expect(page.locator("#prompt")).to_be_disabled()
