import shutil

import pytest

from bench.ranking import leaderboard

from .synthetic import SOFTMAX, result, save, sweep

NAME = '</script><script>window.ran = 1</script>"><img src=x>'


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page(offline=True)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    save(folder, *sweep(examples=200, epochs=8), *sweep("linf", seeds=1, examples=200, epochs=1))
    save(folder, result(NAME, flags=[SOFTMAX], pgd20="1" * 200, fast="1" * 200), result(NAME, sample="other"))
    leaderboard([folder], folder)
    return (folder / "index.html").as_uri()


@pytest.fixture
def page(tab, address):
    errors, requests = [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: requests.append(request.url))
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.goto(address)
    yield tab
    assert (errors, requests) == ([], [address])


def test_sorting_keeps_flagged_rows_last(page):
    table = page.locator(".ranking").first
    for descending in (True, False):
        table.get_by_role("button", name="Natural").click()
        *sound, flagged = map(float, table.locator("td:nth-child(5) span").all_text_contents())
        assert sound == sorted(sound, reverse=descending)
        assert (len(sound), flagged) == (10, 100)


def test_filtering_narrows_the_table_and_the_plots(page):
    board = page.locator(".board").first
    for words, count in [("engm", 5), ("TRADES engm", 1), ("method=at", 2), ("nothing", 0)]:
        board.locator("input").fill(words)
        parts = (".ranking > tbody:visible", ".scatter .series", ".curves .series")
        assert [board.locator(part).count() for part in parts] == [count] * 3


def test_the_best_row_is_highest_in_the_plot(page):
    marks = page.locator(".board").first.locator(".scatter circle")
    heights = marks.evaluate_all("marks => marks.map(mark => +mark.getAttribute('cy'))")
    assert heights == sorted(heights) and len(heights) == 10
    assert "NaN" not in page.locator("main").inner_html()


def test_a_row_opens_to_its_settings_curves_and_commands(page):
    row = page.locator(".ranking > tbody").first
    assert "bench train" not in row.inner_text()
    row.locator(".open").click()
    assert row.inner_text().count("bench train") == 3
    assert "batch_size=128" in row.inner_text()
    assert row.locator("svg path").count() == 3


def test_a_name_is_only_text(page):
    assert page.locator(".flagged .open").text_content() == f"{NAME} †"
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]


def test_a_phone_shows_the_deciding_columns_without_scrolling(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.locator(".open").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for heading in ("Fast", "ENGM is"):
        box = page.get_by_role("button", name=heading, exact=True).first.bounding_box()
        assert box["x"] + box["width"] <= 390
