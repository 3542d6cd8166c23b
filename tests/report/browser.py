import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def opened(report, width=1280, height=720):
    """The report in Chromium. It must draw every chart, with no error and no request."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(offline=True, viewport={"width": width, "height": height})
        problems, address = [], report.resolve().as_uri()
        page.on("console", lambda note: note.type == "error" and problems.append(note.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url != address and problems.append(request.url))
        page.goto(address)
        page.wait_for_function(
            "[...document.querySelectorAll('.chart')].every(c => c.querySelector('.role-mark *'))"
        )
        yield page
        assert problems == []
