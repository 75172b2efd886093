"""The page in headless Chromium, at the widths of a phone, a tablet and a desktop, and in print."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import rattler

from binsum.support.cache import Cache, compute_digest
from tests.report.samples import NAMES, SAMPLES

pytestmark = pytest.mark.heavy

# Qt's wheel expects these of a desktop. Taking them from conda-forge needs neither that nor root.
LIBRARIES = (
    "alsa-lib dbus fontconfig fonts-conda-forge krb5 libdrm libegl "
    "libgbm libgl libglib libudev1 libxkbcommon libxkbfile nss xorg-libxcomposite xorg-libxdamage "
    "xorg-libxrandr xorg-libxtst"
)
FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update"
FAULTY = '<img src="absent.png"><div style="width: 2000px">wide</div><script>absent()</script>'


async def install_libraries(directory):
    found = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], LIBRARIES.split(), virtual_packages=found)
    await rattler.install(records, directory / "env", show_progress=False)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def inspections(directory):
    for name, html in (
        ("faulty", FAULTY),
        *((create_sample.__name__, create_sample().html) for create_sample in SAMPLES),
    ):
        (directory / f"{name}.html").write_text(html, encoding="utf-8")
    tools = Cache("tools").get_or_create(
        compute_digest(LIBRARIES), lambda path: asyncio.run(install_libraries(path))
    )
    variables = {
        "LD_LIBRARY_PATH": str(tools / "env/lib"),
        "QT_QPA_PLATFORM": "offscreen",
        "QT_QUICK_BACKEND": "software",
        # Chromium has no sandbox for root, and then starts only if told to do without.
        "QTWEBENGINE_CHROMIUM_FLAGS": FLAGS + " --no-sandbox" * (os.geteuid() == 0),
        "DBUS_SYSTEM_BUS_ADDRESS": "disabled:",
        "DBUS_SESSION_BUS_ADDRESS": "disabled:",
    }
    command = [sys.executable, Path(__file__).with_name("chromium.py"), *directory.glob("*.html")]
    return json.loads(subprocess.check_output(command, env=os.environ | variables, timeout=900))


def test_every_page_is_offline_quiet_and_within_the_screen(inspections, directory):
    faulty = inspections["faulty"]
    assert any("absent is not defined" in message for message in faulty["console"])
    assert len(faulty["requests"]) > 1
    assert all(view["scrolls"] and view["overflowing"] for view in faulty["views"])

    for name in (create_sample.__name__ for create_sample in SAMPLES):
        inspection, path = inspections[name], directory / f"{name}.html"
        assert (inspection["loaded"], inspection["console"], inspection["requests"]) == (
            True,
            [],
            [path.as_uri()],
        )
        for view in inspection["views"]:
            assert (view["scrolls"], view["overflowing"]) == (False, []), (name, view["width"])
            assert not {"script", "img", "b"} & set(view["tags"])
        pdf_pages = re.findall(rb"/Type /Page\b", path.with_suffix(".pdf").read_bytes())
        assert 1 <= len(pdf_pages) <= 4, name
    assert all(name in inspections["create_classifier"]["views"][0]["text"] for name in NAMES)
