"""Tests of the status page and the report in headless Chromium."""

import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

import qomax
from qomax.v1 import qomax_pb2 as pb
from tests.monitor.workers import cause_outage, complete_trials, run_workers
from tests.servers import Server

CHART_SELECTOR = "#best-chart svg, #share-chart svg, #tail-chart svg"
FAST_TIMERS_SCRIPT = """{
  const originalSetTimeout = setTimeout;
  window.setTimeout = (callback, delayMs) => originalSetTimeout(callback, delayMs / 8);
}"""

expect.set_options(timeout=60_000)


# Module scope, because while Playwright is running, `asyncio.run` fails in this thread.
@pytest.fixture(scope="module")
def browser(require_program):
    chromium = require_program(shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def open_page(browser):
    """Return a function that opens the study list, a study page or a report.

    The test fails on a script error, a dialog, a CSP violation or a request to another host.
    """
    violations = []
    with browser.new_context() as context:
        context.add_init_script(FAST_TIMERS_SCRIPT)

        def open_monitored_page(server, study_name=None, *, report_path=None):
            base_url = report_path.as_uri() if report_path else f"http://{server.http}/"

            def check_console_message(message):
                if "Security Policy" in message.text:
                    violations.append(message)

            def check_request(request):
                if not request.url.startswith(base_url):
                    violations.append(request.url)

            page = context.new_page()
            page.on("pageerror", violations.append)
            page.on("dialog", violations.append)
            page.on("console", check_console_message)
            page.on("request", check_request)
            path = "" if study_name is None else f"study?{urlencode({'name': study_name})}"
            page.goto(base_url + path)
            return page

        yield open_monitored_page
    assert not violations


@pytest.fixture(params=["page", "report"])
def open_study(request, open_page, shared_server, tmp_path):
    """Return a function that opens a study's page, or its report from a file."""

    def open_page_or_report(study):
        if request.param == "page":
            return open_page(shared_server, study.name)
        report_path = tmp_path / "report.html"
        report_path.write_text(study.render_report(), encoding="utf-8")
        return open_page(None, report_path=report_path)

    return open_page_or_report


def locate_column(page, section, heading):
    expect(page.locator(f"{section} th").get_by_text(heading, exact=True)).to_be_attached()
    column_number = page.locator(f"{section} th").all_text_contents().index(heading) + 1
    return page.locator(f"{section} td:nth-child({column_number})")


def test_page_updates_without_reload_from_study_creation(open_page, tmp_path, db):
    with Server(tmp_path, db=db) as server, server.create_client(worker="node-7") as client:
        page = open_page(server)
        expect(page.locator("main")).to_contain_text("No studies yet")
        expect(page.locator(".command").last).to_contain_text(f"--address {server.address} --")
        study = client.create_study("tune", ["svm", "forest", "knn"])
        page.get_by_role("link", name="tune").click()
        expect(page.locator("#best")).to_contain_text("No reward yet")
        expect(page.locator(".command")).to_contain_text(f"run tune --address {server.address} --")
        expect(page.locator("#leader-explanation")).to_contain_text("Warm-up")
        page.evaluate("window.neverReloaded = true")

        open_trial = study.next_arm()
        study.next_arm().fail("out of memory")
        with run_workers(study, study):
            expect(page.locator(CHART_SELECTOR)).to_have_count(3)
            expect(locate_column(page, "#open", "Worker").first).to_have_text("node-7")
            expect(locate_column(page, "#failures", "Reason")).to_have_text("out of memory")
            open_trial.report(12.5, {"depth": 9})
            expect(page.locator("#best .primary-value")).to_have_text(f"12.5 by {open_trial.arm}")
            expect(page.locator("#best dl")).to_have_text("depth9")

        status = study.status()
        expect(page.locator("#progress .primary-value")).to_have_text(f"{status.spent:,}")
        expect(page.locator("#leader .primary-value")).to_have_text(status.leader)
        expect(page.locator("#leader rect").last).to_contain_text(status.leader)
        expect(page.locator("#best-chart title").last).to_contain_text(f"12.5 by {open_trial.arm}")
        expect(page.locator("#open")).to_contain_text("None")
        arms = [status.arms[arm] for arm in page.locator("#arms bdi").all_text_contents()]
        assert len(arms) == 3
        expected_wins = [f"{arm.duels.won:,}" for arm in arms]
        expected_losses = [f"{arm.duels.lost:,}" for arm in arms]
        expect(locate_column(page, "#arms", "Duels won")).to_have_text(expected_wins)
        expect(locate_column(page, "#arms", "lost")).to_have_text(expected_losses)
        assert page.evaluate("window.neverReloaded")


def test_minimizing_study_shows_lowest_reward_until_voided(
    open_page, shared_server, client, study_name
):
    study = client.create_study(study_name, ["a"], direction="minimize")
    trials = study.next_arms(4)
    for trial, reward in zip(trials, (5, 3, -70, 9), strict=True):
        trial.report(reward)
    page = open_page(shared_server, study_name)
    expect(page.locator("#best .primary-value")).to_have_text("-70 by a")
    expect(page.locator("#tail-chart h2")).to_contain_text("Lower tails")
    expect(page.locator("#tail-chart title").last).to_have_text("a: best -70")
    expect(page.locator("#best-chart title").last).to_contain_text("-70.0 by a")

    study.void([trials[2].id])
    expect(page.locator("#best .primary-value")).to_have_text("3 by a")
    expect(page.locator("#tail-chart title").last).to_have_text("a: best 3")
    expect(page.locator("#best-chart")).not_to_contain_text("-70")


def test_names_and_metadata_are_escaped(open_page, shared_server, study_name):
    markup = "</title></svg></script><!--<img src=x onerror=alert(1)>\"'&amp;{{7*7}} 日本語"
    unsafe_name = f"../{study_name}?#+%2F{markup}"
    with shared_server.create_client(worker=markup) as client:
        study = client.create_study(unsafe_name, [markup])
        study.next_arm().report(1, {markup: markup})
        study.next_arm().fail(markup)
        study.next_arm()

        page = open_page(shared_server)
        page.get_by_role("searchbox").fill(f"{unsafe_name} ")
        expect(page.locator("#studies .name-cell")).to_have_text([unsafe_name, markup])
        expect(page.locator("img")).to_have_count(0)

        page.locator("#studies a").click()
        expect(page.locator("h1")).to_have_text(unsafe_name)
        for selector in (
            "#best dt",
            "#best dd",
            "#leader .primary-value",
            "#arms bdi",
            "#failures .reason-cell",
        ):
            expect(page.locator(selector)).to_have_text(markup)
        expect(locate_column(page, "#open", "Worker")).to_have_text(markup)
        expect(page.locator("#share-chart title")).to_have_text(markup)
        page.locator("#best a").click()
        expect(page.locator("dialog dd").last).to_have_text(markup)
        expect(page.locator("img")).to_have_count(0)


def test_best_params_are_shown_as_text(open_page, shared_server, client, study_name):
    markup = "<img src=x onerror=alert(1)>"
    arms = {"sampled": {markup: qomax.Categorical([markup]), "C": qomax.Float(0, 1)}, "fixed": 4}
    study = client.create_study(study_name, arms)
    study.enqueue_trial("sampled", {"C": 0.125})
    study.next_arm().report(1, {"epochs": 9})
    page = open_page(shared_server, study_name)
    expect(page.locator("#best-params dt")).to_have_text([markup, "C"])
    expect(page.locator("#best-params dd")).to_have_text([markup, "0.125"])
    expect(page.locator("#best-metadata")).to_have_text("epochs9")
    expect(page.locator("img")).to_have_count(0)

    study.enqueue_trial("fixed")
    study.next_arm().report(2)
    expect(page.locator("#best-params")).to_have_text("params4")


def test_200_arms_fit_phone_viewport_and_refresh_preserves_scroll_position(
    open_page, shared_server, client, study_name
):
    study = client.create_study(study_name, [f"{index}-{'long' * 50}" for index in range(200)])
    complete_trials(study, 1000)
    page = open_page(shared_server, study_name)
    expect(page.locator(CHART_SELECTOR)).to_have_count(3)
    expect(page.locator("#arms .tail-bar")).to_have_count(200)
    for width in (1360, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width

    table = page.locator("#arms .scrollable")
    table.evaluate("table => table.scrollTop = 900")
    study.set_budget(5000)
    expect(page.locator("#progress .primary-value")).to_have_text("1,000 of 5,000")
    assert table.evaluate("table => table.scrollTop") == 900


def test_long_failure_reason_does_not_hide_other_arms(open_page, shared_server, client, study_name):
    study = client.create_study(study_name, ["a", "b", "c"])
    for trial in study.next_arms(3):
        trial.fail("Traceback\n" + "    a frame\n" * 60)
    page = open_page(shared_server, study_name)
    expect(page.locator("#failures .reason-cell")).to_have_count(3)
    table = page.locator("#failures .scrollable")
    assert table.evaluate("table => table.scrollHeight - table.clientHeight") == 0


def test_page_prompts_for_token_and_shows_connection_state(open_page, tmp_path):
    with Server(tmp_path, token="valid-token") as server:
        with server.create_client() as client:
            client.create_study("secret", ["a"])
        page = open_page(server)
        assert "secret" not in page.content()
        page.locator("#token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("The token is invalid")

        page.locator("#token").fill("valid-token")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="secret").click()
        expect(page.locator("h1")).to_have_text("secret")
        assert "valid-token" not in page.url
        assert not page.context.cookies()
        expect(open_page(server, "secret").locator("h1")).to_have_text("secret")  # A new tab.
        assert page.evaluate("localStorage.length") == 0

        server.kill()
        expect(page.locator("#disconnected")).to_be_visible()
        server.start()
        expect(page.locator("#connected")).to_be_visible()


def test_outage_shows_scope_and_reason(shared_server, client, study_name, open_page):
    study = client.create_study(study_name, ["a", "b"], policy="round-robin")
    reason = "<script>alert(1)</script> CUDA error"
    cause_outage(shared_server, study, "host", reason, host="<b>gpu-7")
    page = open_page(shared_server, study_name)
    expect(page.locator("header .outage")).to_be_visible()
    expect(locate_column(page, "#outages", "Scope")).to_have_text(["host <b>gpu-7"])
    expect(locate_column(page, "#outages", "Latest reason")).to_have_text([reason])
    expect(locate_column(page, "#failures", "Reason")).to_have_text([f"{reason} voided"] * 2)


def test_trial_list_sorts_filters_and_opens_a_whole_trial(open_study, client, study_name):
    arms = {"svm": {"C": qomax.Float(0, 100)}, "knn": {"k": 3}}
    study = client.create_study(study_name, arms, direction="minimize")
    metadata = {f"key{index}": index for index in range(12)}
    metadata |= {"log": "x" * 900 + "END", "nested": {"id": 2**63 + 1}}
    for c, reward in ((9, 0.12345679), (10, 0.12345671), (50, 7)):
        study.enqueue_trial("svm", {"C": c})
        study.next_arm().report(reward, metadata if c == 10 else None)
    study.enqueue_trial("knn")
    study.next_arm().fail("singular matrix")
    page = open_study(study)
    expect(locate_column(page, "#best-trials", "Reward")).to_have_text(
        ["0.1234567", "0.1234568", "7"]
    )
    expect(locate_column(page, "#best-trials", "Parameters").first).to_have_text("C 10.0")
    numbers = locate_column(page, "#trials", "Trial")
    expect(numbers).to_have_text(["3", "2", "1", "0"])
    for expected_numbers in ("1023", "2013", "3210"):  # Best first, reversed, and reset.
        page.locator("#trials").get_by_role("button", name="Reward").click()
        expect(numbers).to_have_text(list(expected_numbers))
    for text, expected_numbers in {
        "SINGULAR ": "3",
        "C >= 10": "21",
        "svm reward<1 key3=3": "1",
        "": "3210",
    }.items():
        page.locator("#trial-filter").fill(text)
        expect(numbers).to_have_text(list(expected_numbers))
    page.locator("#trial-arm").select_option("svm")
    page.locator("#trials").get_by_role("button", name="C", exact=True).click()
    expect(numbers).to_have_text(["0", "1", "2"])

    numbers.get_by_role("link", name="1").click()
    expect(page.locator("dialog dl").last.locator("dd")).to_have_text(
        [*map(str, range(12)), metadata["log"], str(2**63 + 1)]
    )
    expect(page.locator("dialog dt").last).to_have_text("nested.id")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()
    page.locator("#arms summary").first.click()
    expect(page.locator("#arms details[open] dd")).to_have_text("0.0 to 100.0")


def test_parameter_charts_are_ranked_by_importance(open_study, client, study_name):
    unit = qomax.Float(0, 1)
    arms = {
        "first": {"a_noise": unit, "signal": unit},
        "second": {
            "kind": qomax.Categorical(["plain", "tuned"]),
            "depth": qomax.Int(1, 999, when={"kind": ["tuned"]}),
        },
    }
    study = client.create_study(study_name, arms, policy="round-robin", sampler="random", seed=1)
    complete_trials(study, 100, lambda trial: trial.params.get("signal", -len(trial.params)))
    page = open_study(study)
    panel = page.locator("#parameters [data-arm]:visible")
    expect(panel.locator("figcaption b")).to_have_text(["signal", "a_noise"])
    result_count = study.status().arms["first"].completed
    expect(panel.locator("figure").first.locator("circle")).to_have_count(result_count)
    panel.locator("circle.best").first.click()
    expect(page.locator("dialog")).to_contain_text(study.status().best.id)
    page.get_by_role("button", name="Close").click()

    page.locator("#parameter-arm").select_option(label="second")
    expect(panel.locator("figcaption b")).to_have_text(["kind", "depth"])
    expect(panel.locator(".importance").last).to_have_text("0%")
    active_count = sum("depth" in record.params for record in study.history())
    expect(panel.locator("figure").last.locator("circle")).to_have_count(active_count)


def test_sorting_filters_and_colors_survive_a_refresh(open_page, shared_server, client, study_name):
    names = [f"arm-{index}" for index in range(20)]
    study = client.create_study(study_name, names, policy="tail-rank")
    complete_trials(study, 50, lambda trial: names.index(trial.arm))
    page = open_page(shared_server, study_name)
    expect(locate_column(page, "#arms", "Target share")).to_have_count(20)
    expect(page.locator("#arms")).not_to_contain_text("Duels")
    get_colors = "arms => arms.map(arm => getComputedStyle(arm, '::before').backgroundColor)"
    colors = page.locator("#arms .arm").evaluate_all(get_colors)
    assert len(set(colors)) == 20

    complete_trials(study, 50, lambda trial: 100 - names.index(trial.arm))
    expect(page.locator("#trials h2")).to_contain_text("100 in all")
    expect(page.locator("#arms bdi")).to_have_text(names)
    assert page.locator("#arms .arm").evaluate_all(get_colors) == colors

    page.locator("#trial-state").select_option("completed")
    page.locator("#arms").get_by_role("button", name="Best").click()
    page.locator("#arm-table-filter").fill("ARM-1 ")
    study.enqueue_trial("arm-12")
    study.next_arm().report(1000)
    study.next_arm()
    expect(page.locator("#arms bdi:visible").first).to_have_text("arm-12")
    expect(page.locator("#arms bdi:visible")).to_have_count(11)
    expect(page.locator("#trial-state option")).to_have_text(["All states", "completed", "open"])
    expect(page.locator("#trial-count")).to_have_text("50 of 101")
    expect(page.locator("#trial-state")).to_have_value("completed")
    expect(page.locator("#arm-table-filter")).to_be_focused()


def test_large_study_states_its_selection_and_reaches_every_trial(
    open_page, shared_server, client, study_name
):
    study = client.create_study(study_name, ["a"], policy="round-robin")
    trials = study.next_arms(1500)
    study.report_many({trial.id: -index for index, trial in enumerate(trials)})
    page = open_page(shared_server, study_name)
    expect(page.locator("#trial-lookup")).to_contain_text("cover only 1,000 trials")
    page.locator("#trials").get_by_role("button", name="Reward").click()
    expect(locate_column(page, "#trials", "Trial").first).to_have_text("0")
    page.get_by_label("Open any trial by number").fill("300")
    page.keyboard.press("Enter")
    expect(page.locator("dialog")).to_contain_text(trials[300].id)


def test_limits_costs_prior_suspension_and_expiry_are_shown(
    open_page, shared_server, client, study_name
):
    prior_study = client.create_study(f"{study_name}-prior", ["a", "b"])
    complete_trials(prior_study, 4)
    study = client.create_study(
        study_name, ["a", "b"], max_cost=10, max_seconds=7200, target=5, prior=[prior_study.name]
    )
    study.next_arm(arms=["a"]).report(1, cost=2.5)
    request = pb.NextArmRequest(study=study_name, worker="killed:1", lease_seconds=0.01)
    shared_server.create_stub().NextArm(request)
    study.next_arm(arms=["b"]).release(retry_after_seconds=600)
    page = open_page(shared_server, study_name)
    expect(page.locator("#prior")).to_contain_text(prior_study.name)
    expect(page.locator("#limit-max_cost")).to_have_text("2.5 of 10")
    expect(page.locator("#limit-max_seconds")).to_contain_text("of 2.0 h")
    expect(locate_column(page, "#arms", "Cost")).to_have_text(["2.5", "0"])
    expect(locate_column(page, "#arms", "Arm").last).to_contain_text("suspended for")
    expect(locate_column(page, "#expiries", "Worker")).to_have_text("killed:1")

    study.next_arm(arms=["a"]).report(2, cost=8)
    expect(page.locator("#finish-reason")).to_contain_text("the cost limit is reached")
