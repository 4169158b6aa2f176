"""Finding the worst episodes: sorting, the expected answer, what a search matched, Back, and a live run."""

import shutil
from unittest import mock

import pytest
from browser import CHROMIUM, canvas_of, chromium, strict_page
from playwright.sync_api import expect
from servers import SAPWOOD, server

import sapwood
from sapwood.core.records import Call, Episode, Sample, Score
from sapwood.runs.run_folder import Run
from sapwood.service.dashboard.html_page import write_report
from sapwood.service.dashboard.search import Query, search

STEPS, EPISODES = 3, 40
LONG_PROMPT = "Read this report. " * 200 + "https://example.org/" + "x" * 200


def episode(step, number):
    """Rewards are all different, and in no order. Episode 5 fails, and 7 has a rare word deep in its thought."""
    words = ["hmm "] * (3000 if number == 7 else number)
    words[1500:1501] = ["Pytha", "goras "] if number == 7 else []
    words = ["<think>", *words, "</think>", "affirmative"]
    sample = Sample((0,) * len(words), (-0.5,) * len(words), (None,) * len(words), "".join(words), "stop")
    call = Call(({"role": "user", "content": LONG_PROMPT},), (), sample, 1.0, step, widths=tuple(map(len, words)))
    score = Score(((step * EPISODES + number) * 37) % 121)
    if number == 5:
        score = Score(None, failure="error", detail="Traceback:\n  somewhere\nKeyError: 'label'")
    return Episode(number // 4, score, (call,), answer=["negative", number // 4])


def log(folder, step, like=None):
    episodes = [episode(like or step, number) for number in range(EPISODES)]
    Run(folder, rollout_mb=10).rollouts.write(step, "train", [episodes[n : n + 4] for n in range(0, EPISODES, 4)])


def rewards(*steps):
    found = (episode(step, number).score.reward for step in steps for number in range(EPISODES))
    return sorted(reward for reward in found if reward is not None)


@pytest.fixture(scope="module")
def runs(folder_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    model, loop = {"name": str(folder_of("llama")), "device": "cpu"}, {"iterations": STEPS, "batch_size": 1}
    config = {"env": {"name": "arithmetic", "count": 20}, "sampling": {"max_new_tokens": 2}}
    sapwood.train(config | {"model": model, "loop": loop, "output_dir": str(folder / "long")})
    for step in range(1, STEPS + 1):
        log(folder / "long", step)
    return folder


@pytest.fixture(scope="module")
def browser(runs):
    if not CHROMIUM:
        pytest.skip("no Chromium")
    with server([*SAPWOOD, "ui", runs, "--port", 0]) as process, chromium() as browser:
        yield browser, process.url


@pytest.fixture
def page(browser):
    with strict_page(browser[0]) as page:
        page.goto(browser[1])
        yield page


def column(page, name):
    return page.locator(f'td[data-label="{name}"]')


def test_sorting_holds_across_steps_and_pages(runs):
    def listed(sort, key="reward"):
        pages = (search(Run(runs / "long"), Query(id="", sort=sort, page=page)) for page in (1, 2, 3))
        return [each[key] for reply in pages for each in reply["episodes"]]

    rising, failed = rewards(1, 2, 3), [None] * STEPS
    assert listed("worst") == failed + rising
    assert listed("lowest") == rising + failed
    assert listed("highest") == rising[::-1] + failed
    assert listed("longest", "length")[:4] == [3004, 3004, 3004, 42]


def test_a_step_that_a_resume_writes_again_is_read_again(runs, tmp_path):
    run, query = Run(shutil.copytree(runs / "long", tmp_path / "run")), Query(id="", step=3, sort="highest")
    assert search(run, query)["episodes"][0]["reward"] == rewards(3)[-1]
    log(run.folder, 3, like=1)
    assert search(run, query)["episodes"][0]["reward"] == rewards(1)[-1] != rewards(3)[-1]


def test_a_report_hides_a_secret_in_the_config_even_where_a_reply_spells_it_in_tokens(runs, tmp_path):
    run = Run(shutil.copytree(runs / "long", tmp_path / "run"))
    config = run.config_path.read_text().replace("\nenv:\n", "\nenv:\n  headers: {Cookie: Pythagoras}\n")
    run.config_path.write_text(config)
    with mock.patch("sapwood.system.secrets._remembered", ()):  # so that no other test has the word masked
        text = write_report(run.folder).read_text()
    assert "Pytha" not in text and '"env.headers.Cookie": "[hidden]"' in text and "hmm [hidden] hmm" in text


def test_a_steps_worst_episodes_are_one_click_from_the_run_and_from_its_curve(page):
    page.get_by_role("link", name="long").click()
    page.get_by_role("link", name="Worst episodes of step 3").click()
    expect(column(page, "Reward")).to_have_text(["–", *map(str, rewards(3))])  # noqa: RUF001
    expect(column(page, "Reply").first).to_have_text("affirmativeerrorKeyError: 'label'")
    expect(column(page, "Expected").first).to_have_text('["negative", 1]')
    for width in (1280, 760, 390):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.get_by_title("Its group").first.evaluate("link => link.getClientRects().length") == 1
        assert page.evaluate("document.documentElement.scrollWidth") == width

    page.go_back()
    canvas = canvas_of(page, "Reward")
    canvas.click(position=canvas.evaluate("c => Chart.getChart(c).getDatasetMeta(0).data[1].getCenterPoint()"))
    expect(column(page, "Reward")).to_have_text(["–", *map(str, rewards(2))])  # noqa: RUF001


def test_a_match_deep_in_a_long_reply_is_shown_and_scrolled_to(page):
    page.goto(f"{page.url}#/episodes?id=long&q=pythagoras")
    expect(page.locator(".match mark")).to_have_text(["Pythagoras"] * STEPS)
    expect(page.locator(".match").first).to_contain_text("In the reply: …hmm hmm")
    page.get_by_title("Its group").first.click()
    expect(page.locator(".chosen").get_by_text("goras")).to_be_in_viewport()
    assert page.evaluate("[...CSS.highlights.get('found')].map(String)") == ["Pythagoras"]
    expect(page.locator(".answer .text")).to_have_text('["negative", 1]')


def test_back_keeps_the_filter_the_sort_the_page_and_the_scroll(page):
    page.goto(f"{page.url}#/episodes?id=long&min=10")
    page.get_by_label("Sort").select_option("highest")
    expected = [str(reward) for reward in reversed(rewards(1, 2, 3)) if reward >= 10]
    expect(column(page, "Reward")).to_have_text(expected[:50])
    page.get_by_role("link", name="Next").click()
    expect(column(page, "Reward")).to_have_text(expected[50:100])
    link = page.get_by_title("Its group").nth(30)
    link.scroll_into_view_if_needed()
    place = link.bounding_box()
    link.click()
    expect(page.locator(".chosen")).to_contain_text(f"reward {expected[80]}")
    page.go_back()
    expect(link).to_be_focused()
    expect(column(page, "Reward")).to_have_text(expected[50:100])
    assert link.bounding_box() == place and page.evaluate("scrollY") > 1000


def test_a_live_list_follows_the_run_but_does_not_move_while_it_is_read(page, runs):
    shutil.copytree(runs / "long", runs / "live")
    page.goto(f"{page.url}#/episodes?id=live")
    expect(column(page, "Step").first).to_have_text("3")
    log(runs / "live", 4)
    expect(column(page, "Step").first).to_have_text("4")
    page.evaluate("scrollTo(0, 900)")
    log(runs / "live", 5)
    expect(newer := page.get_by_role("button", name="newer episodes, up to step 5")).to_be_in_viewport()
    expect(column(page, "Step").first).to_have_text("4")
    newer.click()
    expect(column(page, "Step").first).to_have_text("5")
