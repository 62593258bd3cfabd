"""The pinned frontend in Chromium, on the shared server."""

import importlib.util
import os
import shutil

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Locale": "en",
    "Comfy.VersionCompatibility.DisableWarnings": True,  # with a ComfyUI that pins a newer frontend, they cover buttons
}


@pytest.fixture(scope="session")
def chromium():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    missing = [name for name in ("playwright", "comfyui_frontend_package") if not importlib.util.find_spec(name)]
    if missing := missing + ([] if path else ["chromium on PATH or in CHROMIUM"]):
        (pytest.fail if os.environ.get("QWEN_FAST_REQUIRE_BROWSER") else pytest.skip)(f"needs {', '.join(missing)}")
    return path


@pytest.fixture(scope="module")
def editor(chromium, server, client, example_files):
    """Lives for one module only: while Playwright runs, `asyncio.run` cannot."""
    from graph_editor import Editor
    from playwright.sync_api import sync_playwright

    client.post("/settings", SETTINGS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield Editor(browser.new_page(viewport={"width": 1500, "height": 900}, reduced_motion="reduce"), server.url)
        browser.close()
