"""A real TensorBoard, in Chromium. Set SCREENSHOTS to a folder to keep pictures of its pages."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.browser

POLICIES = ("oracle", "alexp", "evidence", "naive")


@pytest.fixture
def address(shell):
    sweep = shell.run("experiment=demo", "hydra.sweep.dir=sweep")
    assert sweep.code == 0, sweep.err
    command = [Path(sys.executable).with_name("tensorboard"), "--logdir", "sweep", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        announced = (re.search(r"http://localhost:\d+/", line) for line in server.stderr)
        yield next(filter(None, announced))[0]
        server.terminate()


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "this test needs chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 1300, "height": 1010}, device_scale_factor=2)
        browser.close()


def keep_picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(3000)  # charts are drawn some time after their cards appear
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_a_sweep_shows_regret_and_weights(address, page):
    page.goto(f"{address}?tagFilter=(regret/mean|true_map|heatmap)&smoothing=0#timeseries")
    page.get_by_role("button", name="Settings", exact=False).filter(
        has_text="Settings"
    ).last.click()
    for tag in ("regret/mean", "q/true_map"):
        page.locator("scalar-card", has_text=tag).first.wait_for()
    for policy in POLICIES:
        page.locator("runs-selector").get_by_text(policy).first.wait_for()
    heatmap = page.locator("image-card", has_text="q/heatmap").locator("img").first
    heatmap.wait_for()
    page.wait_for_function("image => image.naturalWidth > 0", arg=heatmap.element_handle())
    keep_picture(page, "timeseries")

    page.goto(f"{address}#custom_scalars")
    page.locator("tf-custom-scalar-margin-chart-card").first.wait_for()
    keep_picture(page, "spread")

    page.goto(f"{address}#hparams")
    rows = page.locator("tf-hparams-table-view").get_by_text("evidence", exact=True)
    rows.first.wait_for()
    keep_picture(page, "hparams")
