"""Prose, code and Turkish to evaluate on. Every other file is left for calibration."""

import gzip
import html
import re
import sysconfig
from pathlib import Path

NAMES = ["prose", "code", "turkish"]
_FROM_EACH_FILE = 2500  # characters, so that a text covers many subjects


def _paragraphs(path):
    blocks = re.findall(r'<div class="para">(.*?)</div>', path.read_text(), re.S)
    return "\n".join(" ".join(html.unescape(re.sub("<.*?>", "", b)).split()) for b in blocks)


def _manual(path):
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()
    plain = (re.sub(r"\\f.|\\[&-]", "", line) for line in lines if line[:1] not in ".'")
    return "\n".join(plain)


def text(name, calibration=False):
    folder, pattern, read, package = {
        "prose": (
            "/usr/share/doc/debian-handbook/html/en-US",
            "sect.*.html",
            _paragraphs,
            "debian-handbook",
        ),
        "code": (sysconfig.get_path("stdlib"), "[a-z]*.py", Path.read_text, "python"),
        "turkish": ("/usr/share/man/tr", "man1/*.gz", _manual, "manpages-tr"),
    }[name]
    paths = sorted(path for path in Path(folder).glob(pattern) if not path.is_symlink())
    assert len(paths) > 50, f"install Debian's {package}"
    return "\n\n".join(read(path)[:_FROM_EACH_FILE] for path in paths[not calibration :: 2])
