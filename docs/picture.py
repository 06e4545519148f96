"""Remakes report.png from two examples: `python docs/picture.py`. It needs playwright, and Chromium on the PATH."""

import shutil
from base64 import b64encode
from pathlib import Path

from playwright.sync_api import sync_playwright

import icdsl
from icdsl.report.output.pages import page

DOCS = Path(__file__).resolve().parent
#: Each half's spec, question and colours, and the headings that it shows below the answer's opening.
HALVES = (
    ("failures.icn", "split", "light", ["Pipeline"]),
    ("contention.icn", "busy", "dark", ["The fabric's utilization"]),
)
WIDTH, HEIGHT = 780, 790
QUIET = "gpu", "quic", "background-networking", "component-update", "sync"
EXCERPT = """(headings) => {
  let shown = true;
  for (const each of [...document.querySelector("article").children]) {
    if (each.matches("h3, .standing")) shown = headings.includes(each.textContent);
    if (!shown || each.matches("details")) each.remove();
  }
  for (const each of document.querySelectorAll("header, footer, .metrics > :nth-child(n + 5)")) each.remove();
  document.querySelector(".icdsl").style.display = "flow-root";
  document.querySelector("article").style.height = "calc(100vh - 2rem)";
}"""


def main() -> None:
    with sync_playwright() as playwright:
        flags = ["--no-first-run", "--disable-lcd-text", *(f"--disable-{each}" for each in QUIET)]
        browser, images = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags), ""
        for spec, name, scheme, headings in HALVES:
            tab = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}, color_scheme=scheme)
            tab.set_content(page(icdsl.plan(icdsl.load(DOCS.parent / "specs" / spec), only=name), spec, ".html"))
            tab.evaluate(EXCERPT, headings)
            images += f'<img src="data:image/png;base64,{b64encode(tab.screenshot()).decode()}">'
        tab = browser.new_page(viewport={"width": len(HALVES) * WIDTH, "height": HEIGHT})
        tab.set_content(f'<body style="margin: 0; display: flex">{images}')
        tab.screenshot(path=DOCS / "report.png")


if __name__ == "__main__":
    main()
