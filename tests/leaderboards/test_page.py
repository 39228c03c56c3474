import csv
import io
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from bench.files import write_file
from bench.leaderboards.generating import leaderboard
from bench.leaderboards.planning import adopt_plan
from bench.leaderboards.study import Study
from tests.leaderboards.synthetic import SOFTMAX, profiled, result, save, searched, sweep, training
from tests.leaderboards.tuned import tuned_sides

NAME = '=</script><script>window.ran = 1</script>"><img src=x> 5% & $_'
PHONE = {"width": 360, "height": 700}
MEASURED = Path(__file__).parents[2] / "leaderboards/measured"


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page(
            offline=True, has_touch=True, permissions=["clipboard-read", "clipboard-write"]
        )
        tab.set_default_timeout(20_000)
        yield tab


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two threats with corruptions, the first with 13 rows of which one is flagged, a tuned pair, and tied rows."""
    folder, whole = tmp_path_factory.mktemp("page"), {"pgd20": "10" * 100, "fast": "10" * 100}
    runs = list(sweep(examples=200, epochs=8))
    save(folder, *map(profiled, runs), *(result(run.name, run.training, norm="linf", **whole) for run in runs[:12]))
    save(folder, result("fat", training(method="fat", inner="quick", **searched(0.15)), **whole))
    save(folder, result("ft-ft_rate3-lr0.1", training(method="nft"), **whole))
    save(folder, *tuned_sides(sample="searched", data="searched"))
    save(folder, *(result(name, sample="tied", data="tied") for name in "abcde"))
    save(folder, result(NAME, flags=[SOFTMAX], pgd20="1" * 200, fast="1" * 200))
    adopt_plan(folder, Study("at msgd", planned=[(f"{own} engm", f"{own} msgd") for own in ("at", "trades", "mart")]))
    with pytest.MonkeyPatch.context() as patch:  # The page only links to the PDF files, which are slow to draw.
        patch.setattr("bench.figures.save_plot", lambda path, *_: write_file(path, b""))
        leaderboard([folder], folder)
    return folder


@pytest.fixture
def page(tab, folder):
    errors, requests, address = [], [], (folder / "index.html").as_uri()
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: requests.append(request.url))
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.goto("about:blank")
    tab.goto(address)
    yield tab
    assert (errors, {url.partition("#")[0] for url in requests}) == ([], {address})


@pytest.fixture
def board(page):
    return page.locator(".board").first


def copied(page, within, button):
    within.get_by_role("button", name=button, exact=True).first.click()
    return page.evaluate("navigator.clipboard.readText()")


def tradeoff(board):
    return board.locator("figure", has_text="Clean against robust")


def numbers_in(text):
    return re.findall(r"[-+][\d.]+", text.replace("−", "-"))


def bottom(part):
    return part.evaluate("node => node.getBoundingClientRect().bottom")


def test_the_first_screen_has_the_question_what_was_trained_and_every_planned_verdict(page, board, folder):
    planned = leaderboard([folder]).boards[0].planned
    drawn = board.locator(".asked .interval:has(.series) span")
    assert [text.rpartition("), ")[2] for text in drawn.all_text_contents()] == [pair.verdict for pair in planned]
    assert page.title().startswith("Is ENGM more robust than MSGD? · cifar10, ℓ2")
    context = " ".join(board.locator(".context").all_text_contents())
    assert all(text in context for text in ("small-cnn", "one-step attack", "ENGM: example", "MART: misclassification"))
    assert bottom(drawn.last) < 800


def test_our_board_with_an_untuned_decay_says_so_on_a_phones_first_screen(tab):
    tab.set_viewport_size(PHONE)
    tab.goto((MEASURED / "cifar10-overfit-pgd10/leaderboard/index.html").as_uri())
    caution = tab.locator(".warnings").first
    assert "confounded" in caution.inner_text()
    assert bottom(caution) < min(PHONE["height"], bottom(tab.locator(".answer > p:not(.context)").first))


def test_sorting_keeps_flagged_rows_last(board):
    table = board.locator(".ranking")
    for descending in (True, False):
        table.get_by_role("button", name="Natural").click()
        *sound, flagged = map(float, table.locator("td:nth-child(5) span").all_text_contents())
        assert sound == sorted(sound, reverse=descending)
        assert (len(sound), flagged) == (12, 100)


def test_filtering_narrows_the_table_and_the_plots_by_whole_words_and_values(board):
    counts = {"engm": 5, "TRADES + engm": 1, "tra": 2, "AT": 2, "method=at": 2, "quick": 1, "nothing": 0}
    counts |= {"lr=0.1": 11, "lr = .15": 1, "eps=128/255 fat": 1, "--batch-size=128": 12, "method=at,outer=engm": 1}
    counts |= {"at trades": 4, "at, trades engm": 2, "at engm or mart": 3, "fat engm": 0, "fat steps=10": 0}
    for words, count in counts.items():
        board.locator("input").fill(words)
        assert board.locator(".ranking > tbody:visible").count() == count, words
        assert tradeoff(board).locator(".panels .series").count() == count


def test_the_best_row_is_highest_in_the_plot(page, board):
    heights = (
        tradeoff(board).locator(".panels .series").evaluate_all("all => all.map(group => group.targets[0][0].at[1])")
    )
    assert heights == sorted(heights) and len(heights) == 12
    assert "NaN" not in page.locator("main").inner_html()


def test_each_method_has_a_panel_with_both_optimisers_over_the_epochs(board):
    panels = board.locator(".plots .panelled .panels > div")
    lines = [
        own.locator(".series").evaluate_all("all => all.map(g => g.ariaLabel.split(' (')[0].split(':')[0])")
        for own in panels.all()
    ]
    assert [sorted(own) for own in lines[:2]] == [["AT + ENGM", "AT + MSGD"], ["AWP + ENGM", "AWP + MSGD"]]


def test_points_in_one_place_are_all_named(page):
    plot = tradeoff(page.locator(".board").last)
    plot.locator(".panels .mark").last.hover()
    assert plot.locator(".readout").inner_text().splitlines() == [f"{n}: clean 100.00, robust 50.00" for n in "abcde"]


def test_pointing_between_two_vertices_names_that_line(page, board):
    svg = board.locator("figure", has_text="Accuracy against ε").locator("svg").first
    svg.scroll_into_view_if_needed()
    lines = svg.locator(".series").evaluate_all(
        """all => all.map(group => {
            const path = group.querySelector(".line"), { x, y } = path.getPointAtLength(0.3 * path.getTotalLength());
            const { x: left, y: top } = new DOMPoint(x, y).matrixTransform(path.getScreenCTM());
            return [group.ariaLabel.split(":")[0], left, top];
        })"""
    )
    assert len(lines) == 10
    for name, left, top in lines:
        page.mouse.move(left, top)
        assert f"{name}:" in board.locator(".readout:visible").inner_text()


def test_a_tap_reads_a_curve_inside_its_own_panel_and_scrolling_does_not(page, board):
    page.set_viewport_size(PHONE)
    panel = board.locator(".plots .panelled .panels > div").first
    panel.locator("svg").tap(position={"x": 200, "y": 150})
    readout = panel.locator(".readout")
    reading = readout.inner_text()
    assert re.fullmatch(r"AT \+ .*: [\d.]+ at epoch \d.*", reading)
    assert readout.bounding_box()["y"] > 0 and bottom(readout) < min(bottom(panel), PHONE["height"])
    for event in ("pointerdown", "pointermove"):
        panel.locator("svg").dispatch_event(event, {"pointerType": "touch", "clientX": 60, "clientY": 60})
    assert readout.is_visible() and readout.inner_text() == reading


def test_picking_a_baseline_gives_the_librarys_differences_in_the_table_and_the_plot(board, folder):
    ours = leaderboard([folder]).boards[0]
    for baseline in (ours.rows[7], ours.rows[0]):
        board.get_by_label("Baseline").select_option(label=baseline.name)
        pairs, cells = ours.against(baseline), board.locator(".against td:nth-child(4)")
        shown = [float(number) for text in cells.all_text_contents() for number in numbers_in(text)]
        assert shown == pytest.approx(
            [end for pair in pairs for end in (pair.difference, pair.low, pair.high)], abs=0.006
        )
        assert board.locator(".against [data-verdict] span").all_text_contents() == [pair.verdict for pair in pairs]
        drawn = board.locator(".plots .interval:has(.series)").all_text_contents()
        assert len(drawn) == 11 and drawn[0].startswith(pairs[0].name) and f"{abs(pairs[0].low):.2f} to" in drawn[0]


def test_another_baseline_keeps_the_sort_and_the_columns(board):
    table = board.locator(".against")
    table.get_by_role("button", name="Δ Natural").click()
    headings = table.locator("th").all_text_contents()
    for place in (1, 9):
        board.get_by_label("Baseline").select_option(index=place)
        assert table.locator("th").all_text_contents() == headings and headings[-1] == "Would settle it"
        differences = [float(numbers_in(text)[0]) for text in table.locator("td:nth-child(3)").all_text_contents()]
        assert differences == sorted(differences, reverse=True)


def test_the_tuning_has_a_panel_for_each_setting_and_every_trial_can_be_read(page):
    board = page.locator(".board", has_text="Every trial's score")
    panels = board.locator(".tuning .panels > div")
    assert panels.locator(".title").all_text_contents() == ["By lr", "By weight_decay", "The best score so far"]
    assert [panels.first.locator(kind).count() for kind in (".dot", ".mark", ".cross")] == [4, 2, 2]
    panels.first.locator(".mark").last.hover()
    assert panels.first.locator(".readout").inner_text().endswith(": 34.00 with lr=0.03; weight_decay=0.02")
    board.locator("input").fill("trades")
    assert panels.first.locator(".series").count() == 1


def view(page):
    controls = page.locator("input, select").evaluate_all("all => all.map(control => control.value)")
    return controls, page.locator("table:visible").all_inner_texts()


def test_links_a_reload_and_the_back_button_keep_every_boards_view(page, board):
    second = page.locator(".board").nth(1)
    second.locator("input").fill("trades")
    second.locator(".against").get_by_role("button", name="Row").click()
    board.locator("input").fill("engm")
    board.get_by_label("Baseline").select_option(index=3)
    for table in (".ranking", ".against"):
        board.locator(table).get_by_role("button", name="Natural").click()
    board.locator(".open:visible").last.click()
    row = board.locator(".ranking > tbody:visible").last
    before, links = view(page), [copied(page, board, "Copy link"), copied(page, row, "Copy link to this row")]
    page.reload()
    assert view(page) == before
    for away in (page.locator("nav a").last.click, lambda: page.goto("about:blank")):
        away()
        page.go_back()
        page.wait_for_selector("output:has-text('5 of 13')")
        assert view(page) == before
    for link in links:
        page.goto("about:blank")
        page.goto(link)
        assert view(page) == before
    assert abs(row.bounding_box()["y"]) < 2


def test_a_table_is_copied_as_it_is_shown(page, board, folder, tmp_path):
    ours = leaderboard([folder]).boards[0]
    board.locator("input").fill("engm")
    board.get_by_label("Baseline").select_option(label=ours.rows[-2].name)
    board.locator(".against").get_by_role("button", name="Row").click()
    pairs = sorted((pair for pair in ours.against(ours.rows[-2]) if "ENGM" in pair.name), key=lambda pair: pair.name)
    records = list(csv.DictReader(io.StringIO(copied(page, board.locator(".against"), "CSV"))))
    assert [(own["Row"], float(own["Δ Fast low"])) for own in records] == [(p.name, round(p.low, 4)) for p in pairs]
    latex = copied(page, board.locator(".against"), "LaTeX")
    assert re.findall(r"^(.*ENGM.*?) &", latex, re.MULTILINE) == [pair.name for pair in pairs]
    assert latex.count(r"\toprule") == 1 and "cifar10" in latex

    board.locator("input").fill("")
    assert list(csv.DictReader(io.StringIO(copied(page, board, "CSV"))))[-1]["Method"] == f"'{NAME} †"
    if shutil.which("pdflatex"):
        start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        (tmp_path / "a.tex").write_text("\n".join([start, latex, copied(page, board, "LaTeX"), r"\end{document}"]))
        done = subprocess.run(["pdflatex", "-halt-on-error", "a"], cwd=tmp_path, input=b"", capture_output=True)
        assert done.returncode == 0, done.stdout[-1500:]


def test_the_keyboard_opens_a_row_and_copies_all_its_commands_at_once(page, board):
    row = board.locator(".ranking > tbody").nth(1)
    row.locator(".open").focus()
    for key in ("Enter", "Tab", "Space"):
        page.keyboard.press(key)
    assert page.evaluate("navigator.clipboard.readText()").count("bench train") == 3
    tradeoff(board).locator(".panels .series").first.focus()
    assert "clean" in tradeoff(board).locator(".readout").inner_text()


def test_a_row_names_its_worst_class_and_keeps_autoattacks_subset_apart(board):
    row = board.locator(".ranking > tbody").first
    assert re.search(r"\((cat|dog|ship)\)", row.inner_text())
    row.locator(".open").click()
    assert "AA" not in row.locator(".whole dt").all_text_contents()
    assert row.locator(".subset dt").all_text_contents() == ["Natural", "PGD-20", "Fast", "AA"]
    assert "batch_size=128" in row.inner_text() and row.locator(".panels svg path").count() == 3


def test_every_file_that_the_page_offers_exists_and_published_figures_link_to_their_source(page):
    links = page.locator("a[href]:not([href^='#'], [href^='http'])").evaluate_all("all => all.map(a => a.pathname)")
    assert {Path(link).suffix for link in links} == {".csv", ".tex", ".md", ".json", ".pdf"}
    assert all(Path(link).is_file() for link in links)
    assert page.locator(".published").count() == page.locator(".published .caption a[href^='https']").count() == 3


def test_every_abbreviation_in_the_ranking_is_explained(board):
    shown = " ".join(
        board.locator(".ranking th, .ranking tbody:not(.flagged) tr:first-child td.text").all_text_contents()
    )
    explained = " ".join(board.locator(".glossary dt").all_text_contents())
    assert set(re.findall("[A-Z]{2,}", shown)) == set(re.findall("[A-Z]{2,}", explained)) >= {"MART", "CI", "PGD"}
    assert "inner=quick" in shown and "inner=quick:" in board.locator(".notes").first.inner_text()


def test_a_name_is_only_text(page):
    assert page.locator(".flagged .open").text_content() == f"{NAME} †"
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]


def test_a_phone_clips_no_interval_or_verdict(page, board):
    page.set_viewport_size(PHONE)
    board.locator(".open").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    parts = ".ranking td.number:visible, .differences td[data-verdict]:visible, .interval > *, .interval .series > *"
    ends = board.locator(parts).evaluate_all("all => all.map(node => node.getBoundingClientRect().right)")
    assert len(ends) > 80 and max(ends) <= board.evaluate("node => node.getBoundingClientRect().right") + 1


def test_on_a_phone_names_stay_in_view_as_a_table_scrolls_and_no_heading_covers_a_row(page):
    page.set_viewport_size(PHONE)
    page.locator(".published:not([open]) summary").first.click()
    lefts = page.locator(".scroll:visible").evaluate_all(
        """all => all.filter(box => (box.scrollLeft = 9999) && box.scrollLeft).map(
            box => box.querySelector("td.name").getBoundingClientRect().left - box.getBoundingClientRect().left)"""
    )
    assert len(lefts) >= 3 and min(lefts) > -1
    assert page.locator(".scroll:visible").evaluate_all(
        "all => all.every(box => box.scrollHeight <= box.clientHeight + 1)"
    )
