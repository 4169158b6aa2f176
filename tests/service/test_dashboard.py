"""The dashboard and the report, in a real browser and on real runs."""

import gzip
import shutil

import faults
import httpx
import numpy as np
import pytest
from browser import CHROMIUM, apart, chromium, plotted, strict_page
from evaluations import evaluation, rescored
from playwright.sync_api import expect
from servers import KEY, SAPWOOD, server, service, wait_for
from typer.testing import CliRunner

import sapwood
from sapwood.cli.main import app
from sapwood.runs.run_folder import Run
from sapwood.service.dashboard import episodes, overview, search
from sapwood.service.dashboard.curves import downsampled
from sapwood.service.dashboard.html_page import write_report
from sapwood.service.dashboard.overview import Entry, runs_under

STEPS = 3


@pytest.fixture(scope="module")
def runs(folder_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    text = {
        "model": {"name": str(folder_of("llama")), "lora_rank": 4, "device": "cpu"},
        "loop": {"iterations": STEPS, "batch_size": 4, "group_size": 6},
    }
    doors = {"env": f"{faults.__file__}:Doors"}
    flat = {"env": {"name": f"{faults.__file__}:Faulty", "fault": "flat"}}
    pole = {
        "env": {"name": "gymnasium", "id": "CartPole-v1"},
        "loop": {"iterations": 1, "epochs": 1},
        "eval": {"gifs": 1, "max_tasks": 2},
    }
    for name, config in {"doors": text | doors, "a <b>sweep/flat": text | flat, "pole": pole}.items():
        sapwood.train(config | {"output_dir": str(folder / name)})
    return folder


@pytest.fixture(scope="module")
def url(runs):
    with server([*SAPWOOD, "ui", runs, "--port", 0]) as process:
        yield process.url


@pytest.fixture(scope="module")
def browser(runs):
    if not CHROMIUM:
        pytest.skip("no Chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with strict_page(browser) as page:
        yield page


def rewards(folder):
    return pytest.approx([line["reward"] for line in Run(folder).metrics()], rel=1e-4)


def assert_markup_is_text(page):
    expect(page.get_by_text(faults.MARKUP, exact=True).first).to_be_visible()
    assert page.locator("main script, main img, main .text b, main i").count() == 0 and page.title() != "ran"


def test_a_run_is_opened_and_watched_as_it_trains(page, url, runs):
    shutil.copytree(runs / "doors", runs / "live")
    page.goto(url)
    page.get_by_role("link", name="live").click()
    expect(page.locator(".facts")).to_contain_text("3 of 3")
    assert plotted(page, "Reward") == [rewards(runs / "live")]
    page.get_by_text("Every other metric").click()
    assert plotted(page, "<i>marked</i>") == [[1] * STEPS]
    apart(sapwood.resume, runs / "live", ["loop.iterations=4"])
    expect(page.locator(".facts")).to_contain_text("4 of 4")
    assert plotted(page, "Reward") == [rewards(runs / "live")]
    expect(page.locator(".about")).to_contain_text("finished")
    with Run(runs / "live").locked():
        expect(page.locator(".about")).to_contain_text("running")


def test_a_chart_is_zoomed_by_dragging_and_restored_by_a_button(page, url):
    page.goto(f"{url}#/run?id=doors")
    canvas, steps = (
        page.locator("canvas[width]").first,
        "c => [Chart.getChart(c).scales.x].flatMap(x => [x.min, x.max])",
    )
    canvas.drag_to(canvas, source_position={"x": 145, "y": 80}, target_position={"x": 170, "y": 80})
    assert canvas.evaluate(steps) == [1, 2]
    canvas.hover(position={"x": 60, "y": 80})
    for _ in range(100):  # the chart handles the pointer at its next frame
        if lines := canvas.evaluate("c => Chart.getChart(c).tooltip.body?.flatMap(part => part.lines)"):
            break
        page.wait_for_timeout(50)
    assert len(lines) == 1 and " at step " in lines[0]
    page.get_by_role("button", name="Zoom out").click()
    assert canvas.evaluate(steps) == [0, STEPS]


def test_two_runs_are_compared_by_keyboard_at_a_url_of_their_own(page, url, runs):
    page.goto(url)
    expect(page.get_by_role("row", name="sweep/flat")).to_contain_text("There is no learning signal")
    for name in ("doors", "a <b>sweep/flat"):
        page.get_by_label(f"Compare {name}").press("Space")
    page.get_by_role("button", name="Compare").press("Enter")
    page.wait_for_url("**/compare*")
    page.reload()
    expect(page.locator("td.code:first-child")).to_have_text(["env.name", "env.fault"])
    assert plotted(page, "Reward") == [rewards(runs / "doors"), [0.25] * STEPS]
    light = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    page.get_by_role("button", name="Dark").press("Enter")
    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_a_group_is_found_and_browsed(page, url, runs):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(f"{url}#/episodes?id=doors")
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("link", name="Next").click()
    expect(page.locator("tbody tr")).to_have_count(STEPS * 24 - 50)
    page.get_by_label("Search").fill("ONERROR")
    page.get_by_label("Step", exact=True).fill("2")
    page.keyboard.press("Enter")
    batch = Run(runs / "doors").rollouts.read(2, "train")
    marked = [episode for episode in batch if episode["reward"]]
    expect(page.locator("tbody tr")).to_have_count(len(marked))
    assert_markup_is_text(page)

    page.get_by_title("Its group").first.click()
    group = sorted((each for each in batch if each["group"] == marked[0]["group"]), key=lambda each: -each["reward"])
    expect(page.locator(".episode")).to_have_count(6)
    expect(page.locator(".opening")).to_contain_text("Find the prize")
    first = page.locator(".episode").first
    expect(first.locator(".role")).to_have_text(["assistant", "tool", "assistant"])
    expect(first.locator(".call")).to_have_text('calls look {"side": "left"}')
    expect(first.locator(".scores")).to_contain_text(f"reward 1advantage +{group[0]['advantage']:.3g}")
    shades = first.locator(".token").evaluate_all("tokens => tokens.map(token => +token.dataset.logprob)")
    assert shades == pytest.approx([x for call in group[0]["calls"] for x in call["logprobs"]], abs=0.006)
    assert_markup_is_text(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 375

    page.get_by_role("link", name="across steps").click()
    expect(page.locator("tbody tr")).to_have_count(STEPS * 6)
    assert plotted(page, "Reward")[0][1] == pytest.approx(sum(each["reward"] for each in group) / 6)


def test_a_simulators_gifs_play(page, url):
    for view, count in (("run?id=pole", 2), ("group?id=pole&kind=eval&step=1&group=0", 1)):
        page.goto(f"{url}#/{view}")
        expect(page.locator("img")).to_have_count(count)
        wait_for(lambda: page.locator("img").last.evaluate("image => image.naturalWidth"))


def test_the_report_needs_nothing_else_and_keeps_markup_as_text(page, runs, tmp_path):
    for name in ("pole", "doors"):
        assert CliRunner().invoke(app, ["report", str(runs / name)]).exit_code == 0
        page.goto(shutil.copy(runs / name / "report.html", tmp_path / f"{name}.html").as_uri())
        assert plotted(page, "Reward") == [rewards(runs / name)]
        expect(page.locator("img")).to_have_count(2 * (name == "pole"))
    assert_markup_is_text(page)
    assert "not a run folder" in str(CliRunner().invoke(app, ["report", str(tmp_path)]).exception)


def test_classes_unsolved_tasks_and_a_warm_start_are_on_the_page_and_in_the_report(page, url, runs, config_of):
    config = config_of(f"output_dir={runs / 'classes'}", "warm_start.steps=2", "loop.iterations=1")
    run, names = Run(apart(sapwood.train, config).folder, 1), ["constructor", faults.MARKUP]

    def scored(*replies):
        return evaluation(names, *zip([names[0], *[names[1]] * 3], (names[x] for x in replies), strict=True))

    rescored(run, {0: scored(0, 0, 0, 0), 2: scored(0, 0, 1, 0), 3: scored(0, 1, 1, 0)})
    for address in (write_report(run.folder).as_uri(), f"{url}#/run?id=classes"):
        page.goto(address)
        worst = [faults.MARKUP, "3", "0.00 → 0.67", "none → 1.00", "constructor (1)"]
        expect(page.locator(".classes tbody tr").first.locator("td")).to_have_text(worst)
        expect(page.locator(".matrix [role=cell]")).to_have_text(["2", "1", "", "1"])
        page.get_by_role("button", name="Step 0").click()
        expect(page.locator(".matrix [role=cell]")).to_have_text(["", "3", "", "1"])
        expect(page.locator(".unsolved td")).to_have_text(["3", "Question 3?", faults.MARKUP, "constructor"])
        assert_markup_is_text(page)
        expect(page.locator('[data-fact="Gain from RL"]')).to_contain_text("steps 2 to 30.250")
        expect(page.locator(".breaks")).to_have_text("The warm start is steps 1 to 2, and RL follows it.")
        assert plotted(page, "Held out") == [[0.25, 0.5, 0.75]]
        assert plotted(page, "Loss") == [pytest.approx([line["loss"] for line in run.metrics()[:2]], rel=1e-4)]
    rescored(run, {3: scored(1, 1, 1, 1)})
    expect(page.locator(".unsolved a")).to_have_text("0")
    page.locator(".unsolved a").click()
    expect(page.get_by_role("heading", name="Held out task 0 across steps")).to_be_visible()


@pytest.mark.slow
def test_the_service_shows_its_jobs_behind_its_key(page, tmp_path, folder_of):
    config = tmp_path / "job.yaml"
    config.write_text("env: arithmetic\nloop: {iterations: 1, batch_size: 1}\nsampling: {max_new_tokens: 2}")
    with service(tmp_path / "data", "--model", folder_of("llama")) as served:
        job = sapwood.RLJob.from_config(config, served.url, KEY)
        job.submit()
        for path in ("/", "/ui/", "/ui/api/runs"):
            assert httpx.get(served.url + path, auth=("any", "wrong")).status_code == 401
        assert httpx.get(f"{served.url}/api/rl/jobs", auth=("any", KEY)).status_code == 401
        page.goto(served.url)
        page.get_by_role("link", name=job.job_id).click()
        assert "cut_off" in [each["rule"] for each in job.poll_until_complete(interval=0.2)["findings"]]
        expect(page.locator(".finding").first).to_contain_text("sampling.max_new_tokens")
        page.close()


def test_without_a_key_only_this_machine_is_served(url, runs):
    assert httpx.get(f"{url}api/runs", headers={"Host": "elsewhere.example"}).status_code == 403
    assert httpx.get(f"{url}api/run", params={"id": f"../{runs.name}/doors"}).status_code == 404
    assert "SAPWOOD_API_KEY" in str(CliRunner().invoke(app, ["ui", str(runs), "--host", "0.0.0.0"]).exception)


def test_half_written_files_break_nothing_and_a_damaged_run_is_named(runs, tmp_path):
    run = Run(shutil.copytree(runs / "doors", tmp_path / "run"))
    whole = overview.overview(Entry("run", run))
    for name, half in (("metrics.jsonl", '{"step": 4, "rew'), ("eval/inline_eval.csv", "4,1,0.")):
        with (run.folder / name).open("a") as file:
            file.write(half)
    newest = run.folder / "rollouts/step_000003_train.jsonl.gz"
    (newest.parent / "step_000004_train.jsonl.gz").write_bytes(newest.read_bytes()[:40])
    newest.write_bytes(gzip.compress(gzip.decompress(newest.read_bytes())[:-9]))
    assert overview.overview(Entry("run", run))["curves"] == whole["curves"]
    assert len(search.search(run, search.Query(id="", step=3))["episodes"]) == 23
    (run.folder / "metrics.jsonl").write_text("junk\n")
    (shown,) = map(overview.summary, runs_under(tmp_path))
    assert shown["state"] == "unreadable" and "line 1 is damaged" in shown["error"]


def test_a_slow_search_goes_on_where_it_stopped(runs, monkeypatch):
    monkeypatch.setattr(search, "SCAN_SECONDS", 0)
    run, query = Run(runs / "doors"), search.Query(id="", q="NÉ", max=0.5, only="below")
    replies = [search.search(run, query) for _ in range(3)]
    assert [reply["searching"] for reply in replies] == [2, 1, None]
    played = [episode for step in (3, 2, 1) for episode in run.rollouts.read(step, "train")]
    found = [(e["step"], e["group"]) for e in replies[-1]["episodes"]]
    assert found == [(e["step"], e["group"]) for e in played if e["advantage"] < 0]
    reply = next(e for e in played if not e["reward"])["calls"][1]
    assert [text for text, _ in episodes._tokens(reply)] == ["n", "", "é", ""]


def test_a_long_curve_keeps_its_spikes():
    values = np.array([-1000.0 if step == 6 else np.nan if step > 975 else 0.0 for step in range(1, 1001)])
    curve = downsampled(range(1, 1001), values, 3)
    assert [curve[name][2] for name in ("x", "y", "low", "worst")] == [7, -333.33, -1000, 6]
    assert (len(curve["x"]), curve["x"][-1], curve["y"][-1]) == (335, 1000, None)
    assert downsampled(range(1, 1001), values, 3, cut=5)["x"][:4] == [1, 4, 5, 7]
