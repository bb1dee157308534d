import os
import shutil

import pytest

from support.reports import make_seeds, make_study, make_sweep

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
DISABLED_FEATURES = [
    # Each window would load these pages of Chromium's own, at twice the cost of the rest of it.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "SpareRendererForSitePerProcess"),
    # This list replaces Playwright's, whose entries keep Chromium off the network and steady.
    *("AimEnabled", "LensOverlay", "MediaRouter", "NetworkTimeServiceQuerying", "HttpsUpgrades"),
    *("OptimizationHints", "PreconnectToSearch", "HttpsFirstBalancedModeAutoEnable", "Translate"),
    *("AvoidUnnecessaryBeforeUnloadCheckSync", "DestroyProfileOnBrowserClose", "PaintHolding"),
]


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return make_study(tmp_path_factory.mktemp("report") / "étude 1")


@pytest.fixture(scope="session")
def seeds(tmp_path_factory):
    return make_seeds(tmp_path_factory.mktemp("report") / "seeds")


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    return make_sweep(tmp_path_factory.mktemp("report") / "rates")


@pytest.fixture(scope="module")
def browser():
    """For one module only: Playwright's event loop would get in the way of others' asyncio."""
    path = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if path is None:
        required = os.environ.get("TRACKER_TESTS_NEED_BROWSER")
        (pytest.fail if required else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        flags = [*OFFLINE, f"--disable-features={','.join(DISABLED_FEATURES)}"]
        yield playwright.chromium.launch(executable_path=path, args=flags)
