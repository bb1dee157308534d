"""Drives the browser view as a user does, and fails on any console message or stray request."""

import csv
import io
import re
from contextlib import contextmanager
from functools import cache

import pytest
from playwright.sync_api import expect

from tracker._report.packing import build_report

#: Playwright's own waits back off to a second between tries, which would be most of a test's time.
_DRAWN = """async title => {
    const idle = node => node?.ariaBusy === "false";
    for (const end = Date.now() + 30000; Date.now() < end; await new Promise(go => setTimeout(go, 5))) {
        if (!idle(document.body)) continue;
        if (title === null) return;
        const card = [...document.querySelectorAll(".chart")]
            .find(card => card.querySelector("h3").textContent === title);
        card?.scrollIntoView({block: "nearest"});
        const chart = page.panel.charts?.grid.near.find(chart => chart.figure.node === card);
        if (idle(card) && (chart || !page.panel.charts)) return chart;
    }
    throw new Error(`${title} was not drawn`);
}"""
_CELLS = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"


class Viewer:
    def __init__(self, page):
        self.page = page
        self.rows = page.locator("#runs tbody td:nth-child(2)")
        self.tooltip = page.locator("#tooltip")

    def settle(self):
        self.page.evaluate(_DRAWN, None)

    def chart(self, title):
        self.drawn(title, "null")
        return self.page.locator(".chart").filter(has=self.page.get_by_title(title, exact=True))

    def drawn(self, title, what):
        """Something of a line chart's object, which is ``chart`` in the expression."""
        return self.page.evaluate(f"title => ({_DRAWN})(title).then(chart => {what})", title)

    def spot(self, title, x, y=None):
        return self.drawn(
            title,
            f"""{{
                const box = chart.plot.over.getBoundingClientRect();
                const share = ([low, high], value) => (value - low) / (high - low);
                const up = {0.5 if y is None else f"share(chart.heightRange, chart.scale.to({y}))"};
                return [box.x + box.width * share(chart.range, {x}), box.bottom - box.height * up];
            }}""",
        )

    def point_at(self, title, x, y=None):
        """Returns the tooltip's rows."""
        self.page.mouse.move(*self.spot(title, x, y), steps=2)
        return self.cells("#tooltip")

    def drag(self, title, start, end):
        self.point_at(title, start)
        self.page.mouse.down()
        self.point_at(title, end)
        self.page.mouse.up()
        expect(self.page.locator("#reset-zoom")).to_be_enabled()

    def tab(self, name):
        self.page.get_by_role("tab", name=name).click()
        expect(self.page.get_by_role("tabpanel", name=name)).to_be_visible()
        self.settle()

    def pick(self, label, name):
        box = self.page.get_by_role("combobox", name=label)
        box.fill(name)
        box.press("Enter")
        self.settle()

    def cells(self, within="#panel", rows=""):
        return self.page.locator(f"{within} tbody tr{rows}").evaluate_all(_CELLS)

    def table(self):
        """The rows of the table at the top, each by its headings."""
        self.settle()
        [headings] = self.page.locator("#runs thead tr").evaluate_all(_CELLS)
        return [dict(zip(headings, row, strict=True)) for row in self.cells("#runs")]

    def download(self, button):
        with self.page.expect_download() as saving:
            self.page.get_by_role("button", name=button).click()
        return saving.value.path().read_bytes()

    def csv(self, button):
        return list(csv.DictReader(io.StringIO(self.download(button).decode())))


@contextmanager
def viewing(browser, url, **options):
    complaints, requests = [], []
    with browser.new_context(**{"viewport": {"width": 1280, "height": 1000}} | options) as context:
        page = context.new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        try:
            yield Viewer(page)
        finally:
            assert complaints == []
        assert page.evaluate("window.ran") is None
    address = re.split("[?#]", url)[0]
    assert [each for each in requests if not each.startswith((address, "data:", "blob:"))] == []


@cache
def report_of(folder, **sizes):
    path = folder.parent / f"report{sum(sizes.values())}.html"
    path.write_bytes(build_report([folder], **sizes).html)
    return path.as_uri()


def numbers(text):
    return [float(each) for each in re.findall(r"-?\d[\d.]*(?:e-?\d+)?", text.replace(",", ""))]


def rounded(value, digits):
    """Equals what a number becomes when it is shown with so many significant digits."""
    return pytest.approx(float(f"{value:.{digits}g}"), rel=1e-12)
