"""Real shells complete real command lines."""

import os
import pty
import select
import shlex
import shutil
import subprocess

import pytest

from support.commands import output, refusal

CASES = {
    "atomic qua": "quantize",
    "atomic eval perp": "perplexity",
    "atomic run --think-b": "--think-budget",
    "atomic run --kv q": "q8_0",
    "atomic run smo": "smol.gguf",
    "atomic bench --plot smo": "smol.gguf",
    "atomic-run --no-pa": "--no-pack",
    "atomic-run smo": "smol.gguf",
    "atomic-convert --veri": "--verify",
}
INTERACTIVE = {
    "bash": (["bash", "--norc"], ""),
    "zsh": (["zsh", "-f"], "autoload -U compinit; compinit -u -D; "),
}


def typed_with_tab(shell, line, folder):
    """The line's words after Tab, as the shell would run them."""
    command, prepare = INTERACTIVE[shell]
    shows = "".join(
        f'{p}() {{ echo "<$*>"; }}; ' for p in ("atomic", "atomic-run", "atomic-convert")
    )
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "HOME": str(folder)}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(
        command, cwd=folder, env=env, start_new_session=True, **streams
    ) as process:
        try:
            shown = b""
            for keys, end in [
                (f'{prepare}{shows}eval "$(cat script)"; echo ready$((1 + 1))\n', b"ready2"),
                (f"{line}\t\n", b">\r\n"),
            ]:
                os.write(ours, keys.encode())
                while end not in shown:
                    assert select.select([ours], [], [], 60)[0], shown
                    shown += os.read(ours, 4096)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    return shown.decode().rpartition("<")[2].partition(">")[0].split()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_shell_completes_commands_flags_choices_and_files(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "script").write_text(output("completion", shell))
    (tmp_path / "smol.gguf").touch()
    for line, word in CASES.items():
        if shell == "fish":
            command = ["fish", "-N", "-c", f"source script; complete -C {shlex.quote(line)}"]
            offered = subprocess.check_output(command, cwd=tmp_path, text=True)
            assert [each.partition("\t")[0] for each in offered.splitlines()] == [word], line
        else:
            assert typed_with_tab(shell, line, tmp_path) == [*line.split()[1:-1], word]


def test_another_shell_is_refused_with_the_choices():
    assert "fish" in refusal("completion", "csh")
