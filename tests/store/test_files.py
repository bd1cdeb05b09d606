import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import atomic
from atomic.store import files

TEXT = "Çok güzel café\nsecond line\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(encoding, newline):
    text = TEXT.replace("\n", newline)
    for given in (None, encoding, "cp1254"):  # a BOM has the last word
        assert files.decode_text(f"\ufeff{text}".encode(encoding), "file", given) == TEXT
    assert files.decode_text(text.encode(encoding), "file", encoding) == TEXT
    assert files.decode_text(text.encode(), "file") == TEXT


@pytest.mark.parametrize(
    "data",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        bytes(64),
        bytes(range(1, 256)),
        "plain".encode("utf-16-le"),
        TEXT.encode("latin-1"),
        "Işık ağacın".encode("cp1254"),
    ],
)
def test_no_encoding_is_guessed(data):
    with pytest.raises(atomic.InputError, match=r"^file .*not (valid )?UTF-8.*--encoding$"):
        files.decode_text(data, "file")
    with pytest.raises(atomic.InputError, match=r"save it as UTF-8$"):
        files.decode_text(data, "config.json", "utf-8")


def test_a_named_encoding_is_used(tmp_path):
    (path := tmp_path / "text").write_bytes("Işık ağacın".encode("cp1254"))
    assert files.read_text(path, "Windows-1254") == "Işık ağacın"
    for name in ("klingon", "hex", "a\0"):
        with pytest.raises(atomic.InputError, match="is not a text encoding"):
            files.read_text(path, name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_that_was_cut_is_refused(encoding):
    with pytest.raises(atomic.InputError, match=r"not valid UTF-\d+ at byte"):
        files.decode_text("güneş".encode(encoding)[:-1], "file")


def test_same_file(tmp_path):
    first, hard, soft, other, new = (tmp_path / name for name in "abcde")
    first.touch()
    other.touch()
    hard.hardlink_to(first)
    soft.symlink_to(first)
    assert files.same_file(first, hard) and files.same_file(soft, hard)
    assert files.same_file(new, tmp_path / "x" / ".." / "e")
    assert not files.same_file(first, other) and not files.same_file(first, new)


def test_a_lock_refuses_a_second_user_and_leaves_nothing(tmp_path):
    (link := tmp_path / "link").symlink_to(path := tmp_path / "session")
    for _ in range(2):
        with files.locked(path), pytest.raises(atomic.InputError, match="another program is"):
            files.locked(link).__enter__()
    assert list(tmp_path.iterdir()) == [link]
    with pytest.raises(atomic.StorageError, match="folder exists"), files.locked(path / "below"):
        pass


def test_a_lock_loses_no_update(tmp_path):
    (path := tmp_path / "count").write_text("0")

    def count(_):
        with files.locked(path, wait=60):
            value = int(path.read_text())
            with files.replacing(path) as temporary:
                temporary.write_text(str(value + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(100)))
    assert path.read_text() == "100" and list(tmp_path.iterdir()) == [path]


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


def test_a_temporary_file_is_private_and_a_new_file_is_not(tmp_path):
    (usual := tmp_path / "usual").touch()
    with files.replacing(tmp_path / "new") as temporary:
        assert temporary.parent.stat().st_mode & 0o077 == 0
    assert (tmp_path / "new").stat().st_mode == usual.stat().st_mode


def test_a_killed_writers_files_go_and_a_live_ones_stay(tmp_path):
    program = """if True:
        from pathlib import Path
        from atomic.store import files
        with files.replacing(Path("out")) as temporary, files.scratch_beside(Path("out")) as folder:
            temporary.write_text("half")
            (folder / "step").write_text("half")
            input("ready\\n")
    """

    def halves_after_a_write():
        with files.replacing(tmp_path / "other"):
            pass
        return len(list(tmp_path.glob(".*/*")))

    (tmp_path / ".mine.part").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as writer:
        assert writer.stdout.readline() and halves_after_a_write() == 2
        writer.kill()
    assert halves_after_a_write() == 0 and sorted(path.name for path in tmp_path.iterdir()) == [
        ".mine.part",
        "other",
    ]


def test_writers_in_one_folder_leave_each_other_alone(tmp_path):
    def write(number):
        with files.replacing(tmp_path / f"{number % 4}") as temporary:
            temporary.write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(100)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"] * 4


def test_the_longest_name(tmp_path):
    with files.locked(path := tmp_path / ("ş" * 127)), files.replacing(path):
        pass
    assert list(tmp_path.iterdir()) == [path]
