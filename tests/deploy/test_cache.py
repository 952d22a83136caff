"""Whatever happens to the cache, a call gives the right answer."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import shapescript
from shapescript import cache, compiler

SOURCE = "dim K = 2\nfn times(x: [n]) -> [n] = x * K\n"
CALL = f"import numpy, os, shapescript\nos.write(1, b'%r' % shapescript.compile({SOURCE!r}).times(numpy.ones(1, 'f')).tolist())\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHAPESCRIPT_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def call(folder, monkeypatch):
    """Loads and calls the function afresh. Gives the result, and whether it had to be compiled."""
    builds, build = [], compiler.compile_function
    monkeypatch.setattr(
        compiler, "compile_function", lambda *given, **named: builds.append(1) or build(*given, **named)
    )

    def run(**options):
        builds.clear()
        return float(shapescript.compile(SOURCE, **options).times(torch.ones(1))), bool(builds)

    return run


def start(script):
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


def test_an_entry_is_found_again_by_what_the_code_depends_on(call):
    assert [call(), call(), call(value_checks="off"), call(define={"K": 5})] == [
        (2, True),
        (2, False),
        (2, False),
        (5, True),
    ]


@pytest.mark.long
def test_processes_that_compile_at_once_and_then_one_that_needs_no_compiler(folder):
    eight = "import os, shapescript.compiler, shapescript.modules\nos.fork(), os.fork(), os.fork()\n"
    assert start(eight + CALL).communicate()[0] == "[2.0]" * 8
    assert len(list(folder.iterdir())) == 1
    warm = start(CALL + "import sys; print([name for name in sys.modules if 'mlir' in name])")
    assert warm.communicate()[0] == "[2.0][]\n"


def test_a_writer_that_is_killed(folder, call):
    killed = start("import os; os.fsync = lambda file: (os.ftruncate(file, 99), os.kill(os.getpid(), 9))\n" + CALL)
    assert killed.communicate()[0] == "" and killed.returncode == -signal.SIGKILL
    (draft,) = folder.iterdir()
    assert call() == (2, True) and draft.exists()  # It could be that of a writer who is still at work.
    os.utime(draft, (0, time.time() - 86400))
    assert call(define={"K": 3}) == (3, True) and not draft.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:99] + b"\0\0\0\0" + data[103:],
    ],
    ids=["empty", "cut short", "zeroed", "changed"],
)
def test_a_corrupt_entry_is_replaced(folder, call, damage):
    call()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [call(), call()] == [(2, True), (2, False)]


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_full_disk(folder, call, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    assert [call(), call()] == [(2, True)] * 2 and list(folder.iterdir()) == []


def test_a_read_only_folder_is_still_read(folder, call, monkeypatch):
    call()
    before = list(folder.iterdir())
    folder.chmod(0o500)
    for name in ("replace", "utime"):  # The folder's mode would not stop root.
        monkeypatch.setattr(os, name, failing(errno.EROFS))
    assert [call(), call(define={"K": 3})] == [(2, False), (3, True)] and list(folder.iterdir()) == before
    folder.chmod(0o700)


def test_a_folder_that_cannot_be_made(folder, call, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("SHAPESCRIPT_CACHE", str(folder / "file" / "cache"))
    assert call() == (2, True)


def test_the_entries_used_longest_ago_make_room(folder, call, monkeypatch):
    (folder / "notes.ssx").write_bytes(bytes(10**6))
    call(define={"K": 3}), call(define={"K": 5})
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    monkeypatch.setattr(cache, "MOST_BYTES", 1.25 * (sum(path.stat().st_size for path in folder.iterdir()) - 10**6))
    assert [call(define={"K": k})[1] for k in (3, 7, 3, 7, 5)] == [False, True, False, False, True]
    assert len(list(folder.iterdir())) == 3 and (folder / "notes.ssx").exists()
