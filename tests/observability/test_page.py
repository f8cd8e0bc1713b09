"""The page at `/`, in a real browser."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from harness.cluster import frozen
from harness.requests import ANY, ENDLESS, prompt
from harness.streams import Stream
from harness.waiting import wait_until
from tests.observability import scenes
from tests.observability.browser import chromium
from tests.observability.scenes import ADMIN_KEY, API_KEY, DECODE_SEATS, MODEL

PATIENCE_MS = 90_000
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, live):
    """Afterwards, no script has failed, nothing broke the CSP, and nothing came from elsewhere."""
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.set_default_timeout(PATIENCE_MS)
    problems, urls = [], []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(live.url)
    yield page
    page.close()
    # Chromium reports each refusal that a test provokes.
    assert [p for p in problems if not re.search(r"status of 40[013]|ERR_FAILED", p)] == []
    assert all(url.startswith(f"{live.url}/") for url in urls)


def enter_key(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def send(page, text, *, mode="chat", max_tokens=8):
    page.select_option("#mode", mode)
    page.fill("#prompt", text)
    page.fill("#max-tokens", str(max_tokens))
    page.fill("#temperature", "0")
    page.click("#send")


def change_prompts(page, **fields):
    """Add fields that the box does not offer to the requests that it sends."""
    page.route(
        "**/v1/**", lambda route: route.continue_(post_data=route.request.post_data_json | fields)
    )


def test_the_files_need_no_key_and_hold_no_data_and_the_data_needs_the_admin_key(live):
    def get(path, key=None):
        headers = {"authorization": f"Bearer {key}".encode()} if key else {}
        return httpx.get(live.url + path, headers=headers, trust_env=False, timeout=60)

    for path in ("/", "/page/main.js", "/page/style.css"):
        reply = get(path).raise_for_status()
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        assert MODEL not in reply.text
    assert [get("/page/data", key).status_code for key in (None, API_KEY, ADMIN_KEY)] == [
        *(401, 403, 200)
    ]
    assert get("/page/dat%61").status_code == 401
    assert [get(f"/page/{name}").status_code for name in ("page.py", "..%2Fpage.py")] == [404, 404]


def test_an_api_key_runs_prompts_and_only_an_admin_key_shows_the_cluster(page, live):
    expect(page.locator("#unlock")).to_contain_text("needs a key")
    send(page, "Hello")
    expect(page.locator("#problem")).to_contain_text("key is missing")
    enter_key(page, "wrong")
    expect(page.locator("#unlock")).to_contain_text("does not know this key")

    enter_key(page, f" {API_KEY} ")
    expect(page.locator("#unlock")).to_contain_text("give an admin key")
    change_prompts(page, **ANY)
    send(page, "Hello")
    expect(page.locator("#timing")).to_contain_text("8 tokens")
    body = ANY | {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    reply = live.http.post("/v1/chat/completions", json=body | {"temperature": 0}).json()
    assert page.text_content("#answer") == reply["choices"][0]["message"]["content"]
    expect(page.locator("#prefill")).to_be_hidden()

    enter_key(page, ADMIN_KEY)
    expect(page.locator("#prefill")).to_contain_text(live.prefill.id)
    page.reload()
    expect(page.locator("#decode")).to_be_visible()
    page.click("#forget")
    expect(page.locator("#unlock")).to_contain_text("needs a key")


def test_markup_in_an_answer_or_in_the_models_name_stays_text(page):
    enter_key(page, ADMIN_KEY)
    # A random model writes no markup, but it can be made to repeat some.
    change_prompts(page, **ANY, echo=True)
    send(page, MARKUP, mode="completion")

    expect(page.locator("#timing")).to_contain_text("8 tokens")
    assert page.text_content("#answer").startswith(MARKUP)
    expect(page.locator("#model")).to_have_text(MODEL)
    assert page.locator("#answer *, #model *").count() == 0


def test_the_box_shows_a_refusal_and_stop_aborts_the_request(page, live):
    enter_key(page, ADMIN_KEY)
    send(page, "Hello", max_tokens=10**6)
    expect(page.locator("#problem")).to_contain_text("context")

    aborted = 'kvrelay_requests_total{state="aborted"}'
    before = live.metric(aborted)
    change_prompts(page, **ENDLESS)
    send(page, "Hello")
    expect(page.locator("#answer")).not_to_be_empty()
    page.click("#stop")
    expect(page.locator("#timing")).to_have_text("Stopped.")
    wait_until(lambda: live.metric(aborted) == before + 1, "the abort")


@pytest.mark.exhaustive
def test_the_pool_that_a_burst_waited_for_is_named_and_so_is_a_worker_that_is_lost(page, live):
    enter_key(page, ADMIN_KEY)
    with Stream(live, **ENDLESS, prompt=[prompt(20) for _ in range(DECODE_SEATS + 2)]):
        named = re.compile("had to wait for decode|Decode is the bottleneck")
        expect(page.locator("#verdict")).to_contain_text(named)
        with frozen([live.decode.pid]):
            expect(page.locator("#verdict")).to_contain_text("A worker was lost.")
            expect(page.locator("#decode")).to_contain_text(f"{live.decode.id} silent for")
            expect(page.locator("#decode .summary")).to_contain_text("0 of 1 ready")
        expect(page.locator("#decode .summary")).to_contain_text("1 of 1 ready")


def test_load_latency_and_each_subrequests_way_are_shown(page, live):
    enter_key(page, ADMIN_KEY)
    batch = live.complete(**ANY, prompt=[prompt(50), prompt(60)], max_tokens=5)["id"]
    retried, *_ = scenes.retry_then_abort(live)

    expect(page.locator(f"#{batch}-p1")).to_contain_text("60 → 5")
    row = page.locator(f"#{retried}-p0")
    expect(row).to_contain_text("aborted")
    states = row.locator(".state").evaluate_all("bars => bars.map(bar => bar.classList[1])")
    assert states[:2] == ["queued", "prefilling"]
    assert states[states.index("decoding") + 1] == "queued"
    assert states[-1] == "decoding"
    assert row.locator(".retry").count() >= 1
    page.check("#troubled")
    expect(page.locator(f"#{batch}-p1")).to_have_count(0)
    row.click()
    expect(page.locator(".details")).to_contain_text("Retried after")

    with Stream(live, **ENDLESS, prompt=prompt(2500)):
        expect(page.locator("#decode")).to_contain_text(re.compile(r"[1-9]\d*% held"))
        expect(page.locator("#decode tbody .number").first).to_have_text("1")
    for plot in ("first-token", "token-gap"):
        expect(page.locator(f"#{plot} p")).to_contain_text(re.compile(r"\d m?s median"))
        expect(page.locator(f"#{plot} :is(polyline, circle)").first).to_be_attached()


def test_a_frontend_that_stops_answering_is_said_to_and_the_page_recovers(page):
    enter_key(page, ADMIN_KEY)
    expect(page.locator("#prefill")).to_be_visible()
    page.route("**/page/data", lambda route: route.abort())
    expect(page.locator("#verdict")).to_contain_text("does not answer")
    page.unroute("**/page/data")
    expect(page.locator("#verdict")).not_to_contain_text("does not answer")


def test_with_only_an_api_key_a_server_that_stops_is_said_to_in_plain_words(page):
    page.set_viewport_size({"width": 1400, "height": 300})
    enter_key(page, API_KEY)
    expect(page.locator("#unlock")).to_contain_text("give an admin key")
    page.route("**/*", lambda route: route.abort())
    expect(page.locator("#verdict")).to_contain_text("does not answer")
    send(page, "Hello")
    expect(page.locator("#problem")).to_have_text("The server cannot be reached.")
    expect(page.locator("#problem")).to_be_in_viewport(ratio=1)
    page.unroute("**/*")
    expect(page.locator("#verdict")).to_be_hidden()


@pytest.mark.exhaustive
def test_double_clicks_count_once_and_ones_own_request_is_followed_and_stays_listed(page, live):
    enter_key(page, ADMIN_KEY)
    change_prompts(page, **ENDLESS)
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    page.fill("#prompt", "Hello")
    page.dblclick("#send")
    box = page.locator("#answer")
    followed = "e => e.scrollTop > 50 && e.scrollHeight - e.scrollTop - e.clientHeight < 2"
    wait_until(lambda: box.evaluate(followed), "the box to follow an answer that outgrows it")
    expect(page.locator("#stop")).to_be_focused()

    row = page.locator(f"#{page.text_content('#request')}-p0")
    expect(row).to_contain_text("yours")
    row.click()
    others = live.complete(**ANY, prompt=[prompt(3)] * 110, max_tokens=1)["id"]
    expect(page.locator(f"#{others}-p109")).to_contain_text("done")
    expect(row).to_contain_text("decoding")
    page.dblclick("#stop")
    expect(row).to_contain_text("aborted")
    expect(page.locator(".details")).to_contain_text("the client disconnected")
    assert (len(sent), page.text_content("#timing")) == (1, "Stopped.")


def test_an_expanded_row_goes_when_its_frontend_has_restarted(page, live):
    def restarted(route):
        route.fulfill(json=route.fetch().json() | {"frontend": "new", "subrequests": []})

    enter_key(page, ADMIN_KEY)
    with Stream(live, **ENDLESS, prompt=prompt(20)) as stream:
        page.click(f"#{stream.id}-p0")
        page.route("**/page/data", restarted)
        expect(page.locator("#timeline tbody")).to_have_text(
            "This frontend has had no request yet."
        )
    page.unroute_all(behavior="ignoreErrors")


def test_a_phone_shows_every_bar_and_the_keyboard_reaches_rows_and_the_prompt(page, live):
    page.set_viewport_size({"width": 390, "height": 800})
    enter_key(page, ADMIN_KEY)
    batch = live.complete(**ANY, prompt=[prompt(3)] * 30, max_tokens=1)["id"]
    expect(page.locator(f"#{batch}-p29")).to_contain_text("done")
    edges = "all => all.map(each => each.getBoundingClientRect().right)"
    assert max(page.locator(".bar, .meter, td, .card").evaluate_all(edges)) <= 390
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    rows = page.locator("#timeline tr[id]")
    page.focus("#pause")
    for key in ("Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(rows.nth(1)).to_have_attribute("aria-expanded", "true")
    expect(rows.nth(1)).to_be_focused()
    for _ in range(2):
        page.keyboard.press("Tab")
    expect(page.locator("#prompt")).to_be_focused()
