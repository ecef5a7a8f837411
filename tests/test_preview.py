"""The preview page, in a real browser."""

import shutil

import numpy as np
import pytest
from helpers import build, jpeg, stored, write
from playwright.sync_api import sync_playwright
from servers import Server

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- $data {{x}} \u2028'
# Left to itself, Chromium calls home when it starts.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def show(cli, browser, tmp_path):
    def show(dataset, *flags, **context):
        assert cli("preview", dataset, tmp_path / "page.html", *flags).status == 0
        page, trouble = browser.new_page(**context), []
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: request.url.startswith(("data:", "file:")) or trouble.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert not trouble
        return page

    return show


def test_counts_search_buckets_agreement_and_latents(show, full, tiny_vae):
    page, samples, shown = show(full, "--latents", tiny_vae), stored(full).values(), "#samples figure:visible"
    assert page.locator("#counts dd").all_text_contents()[:2] == ["45", "5"]
    assert page.locator("#charts h3").all_text_contents() == ["Buckets", "Source size", "Crop loss", "Caption length"]
    assert (page.locator(shown).count(), page.locator("#latents img").count()) == (45, 8)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.fill("#search", "THIRD of 42")
    assert page.locator(shown).count() == 1
    page.fill("#search", "")
    page.select_option("#bucket", "80x48")
    assert page.locator(shown).count() == sum(sample["width"] == 80 for sample in samples)

    def worst(sample):
        texts, image = sample["clip_text"].astype("f4"), sample["clip_image"].astype("f4")
        return (texts @ image / np.linalg.norm(texts, axis=1) / np.linalg.norm(image)).min()

    assert min(samples, key=worst)["source"] in page.locator("#agreement figure").first.text_content()
    assert not page.locator("#sampled").is_visible()


def test_captions_and_names_stay_text(show, tmp_path):
    items = [
        {"id": HOSTILE, "image": jpeg(0), "caption": HOSTILE + ".", "label": HOSTILE},
        {"id": HOSTILE + "2", "image": b"<b>"},
    ]
    build(items, tmp_path / "<i>name", source_name=HOSTILE)
    page = show(tmp_path / "<i>name")
    assert (page.title(), page.locator("img").count()) == ("<i>name", 1)
    assert page.locator("#samples figcaption p").text_content() == HOSTILE + "."
    assert HOSTILE in page.locator("#findings li").text_content()


def test_narrow_and_dark(show, full):
    pages = [show(full, viewport={"width": 340, "height": 700}, color_scheme=scheme) for scheme in ("light", "dark")]
    assert all(page.evaluate("document.documentElement.scrollWidth") <= 340 for page in pages)
    assert len({page.evaluate("getComputedStyle(document.body).backgroundColor") for page in pages}) == 2


def test_a_large_remote_dataset_is_sampled_and_says_so(show, out):
    build([{"image": jpeg(0, (16, 16))}] * 2000, out, shard_samples=25)
    with Server(out.parent) as server:
        page = show(f"{server.url}/out", "--samples", 20)
    assert server.requests[".index"] < 20
    assert server.requests[".tar"] < 1000
    assert "random sample" in page.locator("#sampled").inner_text()


def test_someone_elses_page_is_not_overwritten(cli, full, tmp_path):
    page = write(tmp_path, {"index.html": "mine"}) / "index.html"
    assert "--overwrite" in cli("preview", full, page).err
    assert page.read_text() == "mine"


def test_counts_and_notes_are_worded_as_in_the_summary(show, out):
    build([{"image": jpeg(0, (16, 16)), "caption": "small"}], out, size=32)
    page = show(out)
    assert page.locator("#counts dt").all_text_contents() == ["sample", "shard", "stored", "bucket", "rejected"]
    assert "image enlarged" in page.locator("#findings").text_content()
    assert "label" not in page.locator("#findings").text_content()
