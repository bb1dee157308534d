"""Trains on scikit-learn's digits and saves the report of those runs as report.png, beside this file.

Run it with the dev extra installed and ``chromium`` on PATH. Give a folder to keep the runs.
"""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import tracker

EXPERIMENTS = {
    "adam": {"optimizer": "Adam", "lr": 0.003, "width": 64},
    "sgd": {"optimizer": "SGD", "lr": 0.15, "width": 64},
}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


class Preempted(Exception):
    """Stops a run in the middle, so that the picture has a resume in it."""


def train(folder: Path, config: dict, stop_at: int | None = None) -> None:
    pixels, digits = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits))
    training, validation = random_split(data, [0.8, 0.2], torch.Generator().manual_seed(0))
    torch.manual_seed(config["seed"])
    width = config["width"]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer = getattr(torch.optim, config["optimizer"])(model.parameters(), lr=config["lr"])

    def score(x, y):
        logits = model(x)
        return nn.functional.cross_entropy(logits, y), (logits.argmax(1) == y).float().mean()

    plugins = ["checkpoint", {"system": {"interval": 0.1}}]
    with tracker.start(folder, config=config, plugins=plugins) as run:
        run.attach(model=model, optimizer=optimizer)
        for _ in run.epochs(15):
            for x, y in run.steps(DataLoader(training, 32, shuffle=True)):
                if run.step == stop_at:
                    raise Preempted("the job lost its machine")
                loss, _ = score(x, y)
                optimizer.zero_grad()
                loss.backward()
                norm = nn.utils.clip_grad_norm_(model.parameters(), 10)
                optimizer.step()
                run.log(loss=loss, grad_norm=norm, n=len(y))
            with torch.no_grad():
                for x, y in run.steps(DataLoader(validation, 512), phase="valid"):
                    loss, accuracy = score(x, y)
                    run.log(loss=loss, accuracy=accuracy, n=len(y))
                filters = model[0].weight[:16].reshape(4, 4, 8, 8).transpose(1, 2).reshape(32, 32)
                run.log_image("filters", 0.5 + filters / (2 * filters.abs().max()))


def photograph(runs: Path, picture: Path) -> None:
    report = runs.parent / "report.html"
    subprocess.run([sys.executable, "-m", "tracker", "report", runs, "-o", report], check=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1360, "height": 1000}, device_scale_factor=1.5)
        page.goto(report.as_uri())
        page.wait_for_selector(".chart canvas")
        page.wait_for_selector(".chart[aria-busy=true]", state="detached")
        page.screenshot(path=picture, full_page=True)


def main(work: Path) -> None:
    runs = work.absolute() / "digits"
    for name, config in EXPERIMENTS.items():
        for seed in (1, 2, 3):
            train(runs / f"{name}-seed{seed}", config | {"seed": seed})
    narrow = {"optimizer": "Adam", "lr": 0.003, "width": 16, "seed": 1}
    with suppress(Preempted):
        train(runs / "narrow", narrow, stop_at=330)
    train(runs / "narrow", narrow)
    photograph(runs, Path(__file__).with_name("report.png"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary))
