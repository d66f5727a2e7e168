"""A real TensorBoard, in Chromium. Set SCREENSHOTS to a folder to keep pictures of its pages."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.browser

SWEEP = [
    *("-m", "env._target_=my_parts.Lingering", "env.degree=5", "env.grid=50", "runs=2"),
    *("horizon=600", "env.noise=0.03,0.1,0.3", "policy=oracle,alexp,evidence"),
    "hydra.sweep.dir=sweep",
]
LAST_JOB = "evidence,noise=0.3"
PATIENCE = 300  # seconds


def command(name, *arguments):
    return [Path(sys.executable).with_name(name), *arguments]


@pytest.fixture
def sweep(shell):
    """Nine jobs. The last one is still running when the test begins."""
    Path("linger").touch()
    with subprocess.Popen(command("torchbandits", *SWEEP)) as process:
        try:
            while not any(Path("sweep", LAST_JOB).glob("events*")):
                assert process.poll() is None
                time.sleep(0.5)
            yield process
        finally:
            process.kill()


@pytest.fixture
def address(shell):
    options = "--logdir", "sweep", "--host", "127.0.0.1", "--port", "0"
    with subprocess.Popen(
        command("tensorboard", *options), stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            announced = (re.search(r"http://127.0.0.1:\d+/", line) for line in server.stderr)
            yield next(filter(None, announced))[0]
        finally:
            server.terminate()


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "this test needs chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1300, "height": 1010})
        page.set_default_timeout(1000 * PATIENCE)
        yield page
        browser.close()


def keep_picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(3000)  # charts are drawn some time after their cards appear
        page.screenshot(path=Path(folder, f"{name}.png"))


def legible_names(page):
    """Of each row of the run list, the characters that lie inside the list and are not covered."""
    script = """cell => {
        const text = [...cell.querySelectorAll('*')].flatMap(each => [...each.childNodes])
            .find(node => node.nodeType == Node.TEXT_NODE && node.data.trim());
        return [...text.data].filter((_, place) => {
            const range = new Range();
            range.setStart(text, place);
            range.setEnd(text, place + 1);
            const box = range.getBoundingClientRect();
            return cell.contains(document.elementFromPoint(box.right - 1, box.y + box.height / 2));
        }).join('').trim();
    }"""
    cells = page.locator("runs-data-table tb-data-table-content-cell", has_text="noise")
    reload_until(page, lambda: cells.count() == 9)
    return [cell.evaluate(script) for cell in cells.all()]


def reload(page):
    page.locator(".reload-button").click()
    page.wait_for_timeout(2000)


def reload_until(page, is_shown):
    """The server looks for new runs and points only every few seconds, and the page never does."""
    deadline = time.monotonic() + PATIENCE
    while not is_shown():
        assert time.monotonic() < deadline
        reload(page)


def last_point(page):
    """The round and the value that the table under the first chart shows for the last job."""
    row = page.locator("scalar-card tb-data-table-content-row", has_text=LAST_JOB).first
    reload_until(page, row.is_visible)
    _run, value, step, *_ = row.inner_text().split()
    return int(step), float(value)


def test_a_running_sweep_shows_its_jobs_apart_and_a_weight_that_changes(address, page, sweep):
    page.goto(f"{address}?tagFilter=top_maps&smoothing=0#timeseries")
    names = legible_names(page)
    assert sorted(names) == sorted(folder.parent.name for folder in Path().glob("sweep/*/job.json"))
    assert len(set(names)) == 9

    first_step, first_weight = last_point(page)
    reload_until(page, lambda: last_point(page)[1] != first_weight)
    assert last_point(page)[0] > first_step
    keep_picture(page, "running")

    page.goto(f"{address}?tagFilter=heatmap&runFilter={LAST_JOB}#timeseries")
    heatmap = page.locator("image-card", has_text=LAST_JOB).locator("img")
    reload_until(page, lambda: heatmap.count() and heatmap.evaluate("it => it.naturalWidth"))
    keep_picture(page, "heatmap")
    assert sweep.poll() is None and not Path("sweep", LAST_JOB, "summary.json").exists()

    Path("linger").unlink()
    assert sweep.wait(PATIENCE) == 0
    page.goto(f"{address}#custom_scalars")
    page.locator("tf-custom-scalar-margin-chart-card").first.wait_for()
    keep_picture(page, "spread")
    page.goto(f"{address}#hparams")
    page.locator("tf-hparams-table-view").get_by_text("evidence", exact=True).first.wait_for()
    keep_picture(page, "hparams")
