import pytest

import atomic
from atomic.store import files

TEXT = "Çok güzel café\nsecond line\n"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(encoding, newline):
    assert files.decode_text(TEXT.replace("\n", newline).encode(encoding), "file") == TEXT


@pytest.mark.parametrize(
    "data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", bytes(64), bytes(range(1, 256))]
)
def test_binary_is_refused(data):
    with pytest.raises(atomic.InputError, match="not a text file"):
        files.decode_text(data, "file")


def test_latin_1_is_read_with_a_notice_where_guessing_is_allowed():
    with pytest.warns(UserWarning, match="read as Latin-1"):
        assert files.decode_text(TEXT.encode("latin-1"), "file") == TEXT
    with pytest.raises(atomic.InputError, match="not valid UTF-8 at byte 0"):
        files.decode_text(TEXT.encode("latin-1"), "file", guess=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_that_was_cut_is_not_taken_for_latin_1(encoding):
    with pytest.raises(atomic.InputError, match=r"not valid UTF-.* at byte"):
        files.decode_text("güneş".encode(encoding)[:-1], "file")


@pytest.mark.parametrize("path", ["", "a\0b", "\ud800", 3, "x" * 300])
def test_impossible_paths(path):
    with pytest.raises(atomic.AtomicError, match="path"):
        atomic.load(path)


def test_replacing_follows_a_link_and_keeps_the_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with files.replacing(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink() and target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600


def test_an_interruption_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), files.replacing(tmp_path / "out") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
