"""Opens HTML files in Qt's Chromium without a screen, and prints what it finds as JSON.

    python tests/report/chromium.py PAGE.html ...

It leaves a screenshot at each width, and a printed PDF, beside each page.
"""

import json
import sys
from pathlib import Path

from PySide6.QtCore import QEventLoop, QTimer, QUrl
from PySide6.QtWebEngineCore import QWebEnginePage, QWebEngineUrlRequestInterceptor
from PySide6.QtWebEngineWidgets import QWebEngineView
from PySide6.QtWidgets import QApplication

WIDTHS, HEIGHT = (340, 700, 1100), 900
ISOLATED_WORLD = 1

LAYOUT_SCRIPT = """(() => {
  const edge = document.documentElement.clientWidth, all = [...document.body.querySelectorAll("*")];
  const overflows = element => {
    const box = element.getBoundingClientRect();
    return box.width && (box.left < -1 || box.right > edge + 1);
  };
  return JSON.stringify({
    width: innerWidth,
    scrolls: document.documentElement.scrollWidth > edge,
    overflowing: all.filter(overflows).map(element => element.outerHTML.slice(0, 100)),
    tags: [...new Set(all.map(element => element.localName))],
    text: document.body.innerText,
  });
})()"""


class Page(QWebEnginePage):
    def javaScriptConsoleMessage(self, level, message, line, source):  # noqa: N802
        self.console.append(message)


class Requests(QWebEngineUrlRequestInterceptor):
    def interceptRequest(self, request):  # noqa: N802
        self.urls.append(request.requestUrl().toString())
        request.block(not request.requestUrl().isLocalFile())


def wait_for_callback(start):
    """Call ``start`` with a function, and return the arguments that this gets."""
    loop, results = QEventLoop(), []
    start(lambda *arguments: (results.append(arguments), loop.quit()))
    loop.exec()
    return results[0]


def inspect_page(path):
    view, page, requests = QWebEngineView(), Page(), Requests()
    page.console, requests.urls = [], []
    page.setUrlRequestInterceptor(requests)
    view.setPage(page)
    view.show()
    page.load(QUrl.fromLocalFile(path))
    (loaded,) = wait_for_callback(page.loadFinished.connect)
    views = []
    for width in WIDTHS:
        view.resize(width, HEIGHT)
        layout = {"width": None}
        while layout["width"] != width:
            wait_for_callback(lambda callback: QTimer.singleShot(200, callback))
            layout = json.loads(
                *wait_for_callback(
                    lambda callback: page.runJavaScript(LAYOUT_SCRIPT, ISOLATED_WORLD, callback)
                )
            )
        views.append(layout)
        view.grab().save(str(path.with_suffix(f".{width}.png")))
    page.printToPdf(str(path.with_suffix(".pdf")))
    wait_for_callback(page.pdfPrintingFinished.connect)
    return {"loaded": loaded, "console": page.console, "requests": requests.urls, "views": views}


if __name__ == "__main__":
    application = QApplication([])
    print(
        json.dumps({path.stem: inspect_page(path.absolute()) for path in map(Path, sys.argv[1:])})
    )
