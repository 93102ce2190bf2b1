import os
import sys

import anyio
import pytest

from greenroom.agents.surfers import FileSurfer
from greenroom.state import StateError, open_store
from greenroom.teams import Conversation, replay
from support.chat import calls, said
from support.surfing import Driver, Script, alone, call, children, cut_off, pdf, swap_before_open, until

one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])
BOOK = "".join(f"line {n:03} {'Needle  here' if n in (25, 85) else 'hay and straw'}\n" for n in range(100))


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base" / "sub").mkdir(parents=True)
    (tmp_path / "base" / "book.txt").write_text(BOOK)
    return tmp_path / "base"


@pytest.fixture
def do(base):
    return Driver(FileSurfer, base_path=base, page_size=230)


def word(path):
    import docx

    document = docx.Document()
    document.add_heading("Minutes", 1)
    document.save(path)


def excel(path, rows=1):
    import openpyxl

    book = openpyxl.Workbook()
    for row in [("item", "price"), ("tea", 0.000012345), *[("café", 1234567.891)] * rows]:
        book.active.append(row)
    book.save(path)


def slides(path):
    import pptx

    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = "Roadmap"
    deck.save(path)


@one_backend
@pytest.mark.parametrize(
    ("name", "make", "text"),
    [
        ("a.docx", word, "# Minutes"),
        ("a.xlsx", excel, "| tea | 0.000012345 |\n| café | 1234567.891 |"),
        ("a.pptx", slides, "# Roadmap"),
        ("A.PDF", lambda path: path.write_bytes(pdf("Invoice 42")), "Invoice 42"),
    ],
)
async def test_documents_are_read(do, base, name, make, text):
    make(base / name)
    assert text in await do("open_path", path=name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("setting", ["utf-8", "cp1252"])
async def test_a_byte_order_mark_decides_the_encoding(base, encoding, setting):
    (base / "a.csv").write_bytes("\ufeffnom;prix\r\ncafé;1,50\r\n".encode(encoding))
    do = Driver(FileSurfer, base_path=base, encoding=setting)
    assert await do("open_path", path="a.csv") == "a.csv, page 1 of 1:\n\nnom;prix\ncafé;1,50"


@pytest.mark.parametrize(
    ("encoding", "text", "reason"),
    [("cp1252", "café", "byte 3 is not utf-8"), ("utf-16-le", "tea", "null"), ("cp437", "½", "byte 0")],
)
async def test_an_encoding_is_never_guessed(do, base, encoding, text, reason):
    (base / "a.csv").write_bytes(text.encode(encoding))
    assert reason in await do.refused("open_path", path="a.csv")
    told = Driver(FileSurfer, base_path=base, encoding=encoding)
    assert await told("open_path", path="a.csv") == f"a.csv, page 1 of 1:\n\n{text}"


@one_backend
@pytest.mark.parametrize("encoding", ["utf-16", "cp1251"])
async def test_a_page_is_read_by_its_mark_or_else_by_what_it_declares(do, base, encoding):
    (base / "a.html").write_bytes('<meta charset="windows-1251"><h1>Чай</h1>'.encode(encoding))
    assert (await do("open_path", path="a.html")).endswith("# Чай")


async def test_hidden_files_are_read_only_on_request(do, base):
    (base / "sub" / ".git").mkdir()
    for name in (".env", "sub/.git/config"):
        (base / name).write_text("secret")
    (base / "plain.txt").symlink_to(".env")
    (base / ".alias").symlink_to("book.txt")
    for path in (
        ".env",
        "sub/../.env",
        str(base / ".env"),
        "sub/.git/config",
        "plain.txt",
        ".alias",
        ".none",
    ):
        assert "is hidden" in await do.refused("open_path", path=path)
    assert (await do("open_path", path="./sub/..")).splitlines()[2:] == ["book.txt (2,298 bytes)", "sub/"]
    allowed = Driver(FileSurfer, base_path=base, include_hidden=True)
    assert ".env (6 bytes)" in await allowed("open_path", path=".")
    assert "secret" in await allowed("open_path", path=".env")
    assert "secret" in await Driver(FileSurfer, base_path=base / "sub" / ".git")("open_path", path="config")


@pytest.mark.parametrize(
    ("swapped", "path"), [("sub", "sub/a.txt"), ("sub/a.txt", "sub/a.txt"), ("sub", "sub")]
)
async def test_a_link_swapped_in_after_the_check_leads_nowhere(
    do, base, tmp_path, monkeypatch, swapped, path
):
    (base / "sub" / "a.txt").write_text("open")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "a.txt").write_text("secret")
    swap_before_open(monkeypatch, base / swapped, tmp_path / swapped)
    assert "Cannot read" in await do.refused("open_path", path=path)
    assert (base / swapped).is_symlink()


async def test_a_folder_is_listed_afresh(do, base):
    assert (await do("open_path", path=".")).splitlines()[2:] == ["book.txt (2,298 bytes)", "sub/"]
    (base / "sub" / "new.txt").touch()
    assert "sub/new.txt (0 bytes)" in await do("open_path", path=str(base / "sub"))
    assert "no text" in await do("open_path", path="sub/new.txt")


async def test_pages_cover_the_file_and_stop_at_its_ends(do):
    pages = [await do("open_path", path="book.txt"), *[await do("page_down") for _ in range(9)]]
    assert [line for page in pages for line in page.splitlines()[2:]] == BOOK.splitlines()
    assert await do("page_down") == pages[-1]
    assert await do("page_up") == pages[-2]
    await do("open_path", path="book.txt")
    assert await do("page_up") == pages[0]


async def test_search_goes_round(do):
    await do("open_path", path="book.txt")
    assert "Nothing has been searched" in await do.refused("find_next")
    assert "line 025" in await do("find_on_page_ctrl_f", search_string="needle here")
    assert "'(.*' was not found" in await do.refused("find_on_page_ctrl_f", search_string="(.*")
    assert "line 085" in await do("find_next")
    assert "line 025" in await do("find_next")


async def test_calls_made_together_run_in_order(do):
    do.model.replies.append(calls(("open_path", {"path": "book.txt"}), ("page_down", {}), ("page_down", {})))
    results = (await do.agent.run(task="Read.")).messages[-1].results
    assert [each.content[:17] for each in results] == [f"book.txt, page {n} " for n in (1, 2, 3)]


async def test_no_path_leaves_the_base(do, base, tmp_path):
    (tmp_path / "base-secret.txt").write_text("hidden")
    (base / "link.txt").symlink_to(tmp_path / "base-secret.txt")
    (base / "up").symlink_to(tmp_path)
    (base / "loop").symlink_to("loop")
    (base / "inside.txt").symlink_to("book.txt")
    outside = ["..", "../base-secret.txt", "../none", str(tmp_path / "base-secret.txt")]
    for path in [*outside, "link.txt", "up/base-secret.txt", "loop/../link.txt"]:
        assert "outside the folder" in await do.refused("open_path", path=path)
    listed = (await do("open_path", path=".")).splitlines()[2:]
    assert [line.split()[0] for line in listed] == ["book.txt", "inside.txt", "sub/"]
    state = await do.agent.save_state()
    state["workbenches"]["0"]["path"] = "link.txt"
    await do.agent.load_state(state)
    assert "outside the folder" in await do.refused("page_down")


@one_backend
async def test_an_unreadable_file_is_explained_and_the_place_is_kept(do, base):
    (base / "cut.pdf").write_bytes(pdf("Invoice")[:80])
    (base / "program").write_bytes(bytes(range(256)) * 8)
    os.mkfifo(base / "pipe")
    with (base / "huge.txt").open("wb") as file:
        file.truncate(10**10)
    await do("open_path", path="book.txt")
    for path, reason in {
        "cut.pdf": "it is damaged",
        "program": "byte 128 is not utf-8",
        "pipe": "not an ordinary file",
        "huge.txt": "the limit is 50,000,000",
        "gone.txt": "There is no 'gone.txt'",
        "nul\0": "null",
    }.items():
        assert reason in await do.refused("open_path", path=path)
    assert "page 2 of 10" in await do("page_down")


@one_backend
async def test_a_long_file_comes_a_page_at_a_time(base):
    (base / "log.txt").write_text("all is well\n" * 1_000_000 + "disk full\n")
    do = Driver(FileSurfer, base_path=base)
    assert len(await do("open_path", path="log.txt")) < 8100
    assert (await do("find_on_page_ctrl_f", search_string="disk")).endswith("disk full")


async def test_a_timeout_or_a_cancellation_kills_the_conversion(do, base):
    excel(base / "a.xlsx", rows=2000)
    hasty = Driver(FileSurfer, base_path=base, timeout=0.05)
    assert "within 0.05 seconds" in await hasty.refused("open_path", path="a.xlsx")
    assert children("_convert.py") == []
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: do("open_path", path="a.xlsx"))
        await until(lambda: children("_convert.py"))
        group.cancel_scope.cancel()
    assert children("_convert.py") == []


async def test_a_missing_extra_is_named(do, base, monkeypatch):
    (base / "a.pdf").write_bytes(pdf("Invoice"))
    await do("open_path", path="book.txt")  # so that nothing else is left to import
    monkeypatch.setattr(sys, "path", [])
    assert 'pip install ".[files]"' in await do.refused("open_path", path="a.pdf")


async def test_state_holds_the_place_and_a_reset_clears_it(do, base):
    await do("open_path", path="book.txt")
    await do("find_on_page_ctrl_f", search_string="needle")
    other = Driver(FileSurfer, base_path=base, page_size=230)
    await other.carry_on_from(do)
    with pytest.raises(StateError, match="page"):
        await other.agent.load_state({**await do.agent.save_state(), "workbenches": {"0": {"page": 0}}})
    assert "line 085" in await other("find_next")
    await other.agent.on_reset(None)
    assert "book.txt (" in await other("page_down")


async def test_a_cut_off_turn_resumes_and_replays_without_the_file(base, tmp_path):
    def surfer(model):
        return FileSurfer("surfer", model, base_path=base, page_size=230, max_tool_iterations=3)

    async with open_store(tmp_path / "runs.db") as store:
        await cut_off(surfer, store, call("open_path", path="book.txt"), call("page_down"))
        async with Conversation(alone(surfer(Script(call("page_down")))), store, "chat") as chat:
            live = said(await chat.run())[-1]
        assert live.startswith("book.txt, page 3 of 10")
        (base / "book.txt").unlink()
        again = surfer(Script())
        assert said(await replay(alone(again), store, "chat"))[-1] == live
        assert (await again.save_state())["workbenches"]["0"]["page"] == 3
