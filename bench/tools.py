"""How quickly the tools answer, and how the time to check and to compile grows with a program."""

import os
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
SPOTTER, GPT2 = ROOT / "examples/spotter/spotter.ss", ROOT / "examples/pretrained/gpt2.ss"


def median_time(action: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def whole_process() -> None:
    """With bytecode on disk, as `pip install` leaves it."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        commands = [Path(sysconfig.get_path("scripts"), "shapescript"), "check", SPOTTER], [sys.executable, "-c", ""]
        check, empty = (median_time(partial(subprocess.run, c, env=environment, check=True), 15) for c in commands)
    print(f"`shapescript check` on the spotter: {check:.3f} s (an empty Python process: {empty:.3f} s)")


def edits() -> None:
    """As a client sees it, for each key of a new line."""
    sys.path.append(str(ROOT / "tests"))
    from editor_client import Editor

    head, line, tail = GPT2.read_text(encoding="utf-8").rpartition("    return ")
    typed, uri = "    more = sum(arange(16) |> square) + 1", GPT2.as_uri()
    times: dict[str, list[float]] = {"diagnostics": [], "diagnostics and then hints": []}
    with Editor() as editor:
        editor.write(uri, head + line + tail)
        for keys in range(len(typed) + 1):
            start = time.perf_counter()
            found = editor.write(uri, f"{head}{typed[:keys]}\n{line}{tail}")
            times["diagnostics"].append(time.perf_counter() - start)
            assert editor.hints(uri)
            times["diagnostics and then hints"].append(time.perf_counter() - start)
        assert found == []
    for what, each in times.items():
        print(f"an edit of GPT-2, to its {what}: {statistics.median(each) * 1e3:.0f} ms, at most {max(each) * 1e3:.0f}")


def spotters(copies: int) -> str:
    """Renamed copies of the spotter, each of another width so that no kernel is shared, and a function that runs all."""
    text = SPOTTER.read_text(encoding="utf-8").replace("devices cpu, cuda", "")
    items = "|".join(re.findall(r"^(?:dim|fn|struct) (\w+)", text, re.MULTILINE))
    weights = re.findall(r"(\w+): (\[.*?\])", re.search(r"fn forward\((.*?)\) ->", text, re.DOTALL)[1])

    def renamed(part: str, i: int) -> str:
        return re.sub(rf"\b({items})\b", rf"\1_{i}", part.replace("Hidden = 64", f"Hidden = {64 + 16 * i}"))

    parameters = [f"{name}_{i}: {renamed(shape, i)}" for i in range(copies) for name, shape in weights]
    calls = [f"forward_{i}(x, {', '.join(f'{name}_{i}' for name, _ in weights)})" for i in range(copies)]
    whole = f"fn whole(x: Batch_0, {', '.join(parameters)}) -> [b 4] = {' + '.join(calls)}\n"
    return "".join(renamed(text, i) for i in range(copies)) + whole


def growth() -> None:
    from shapescript.compiler import compile_function
    from shapescript.frontend.program import check
    from shapescript.frontend.source import Source
    from shapescript.runtime._core import supported_cpus

    found = {}
    for copies in (1, 10):
        source = Source("spotters.ss", spotters(copies))
        build = partial(compile_function, check(source).main.functions["whole"], (), "cpu", supported_cpus()[:1])
        found[copies] = median_time(partial(check, source), 5), median_time(build, 3)
    for step, one, ten in zip(("checking", "compiling"), found[1], found[10], strict=True):
        print(f"{step} ten spotters: {ten:.2f} s, {ten / one:.1f} times one ({one:.3f} s)")


if __name__ == "__main__":
    whole_process()
    edits()
    growth()
