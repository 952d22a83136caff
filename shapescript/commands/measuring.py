"""The commands that make up a call from sizes: `bench`, `profile`, `launches` and `tune`."""

from __future__ import annotations

import argparse
import functools
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shapescript.commands import terminal
from shapescript.commands.options import UsageError, checked, write_output
from shapescript.flags import add_defines, definition
from shapescript.frontend.diagnostics import count
from shapescript.runtime.dtypes import DTYPES
from shapescript.runtime.errors import CHECK_ERRORS, ArtifactError, Json
from shapescript.runtime.settings import Checks

if TYPE_CHECKING:
    from shapescript.frontend.items.functions import Definition
    from shapescript.frontend.program import Module
    from shapescript.runtime.call.dry_run import Launch
    from shapescript.runtime.profiling.profile import Profile

_FAILURES = (*CHECK_ERRORS.values(), ImportError, MemoryError)
_PROFILED_SECONDS, _MOST_REPEATS = 0.5, 100  # `profile` averages over as many calls as these allow.


def add_call(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("function", metavar="FUNCTION")
    parser.add_argument("sizes", metavar="SIZE=N", type=definition, nargs="*", help="each generic size, such as b=256")
    add_defines(parser)


def _chosen(options: argparse.Namespace) -> tuple[Module, Definition, tuple[str, ...]]:
    """Gives the checked file, the function that the command names, and the dtypes of its dtype variables."""
    from shapescript.samples import instances

    module = checked(options)
    if options.function not in module.functions:
        known = ", ".join(module.functions) or "none"
        raise UsageError(f"{options.file} has no function `{options.function}`; it has {known}")
    dtypes, *others = instances(function := module.functions[options.function], module.program.defines)
    if others:
        raise UsageError("one call has one dtype for each dtype variable, so give `-D` only one")
    return module, function, dtypes


def _loaded(options: argparse.Namespace, backend: str = "native", is_tunable: bool = False) -> Any:
    from shapescript.modules import fill_from_source

    path = Path(options.file).absolute()
    with warnings.catch_warnings(action="ignore"):  # They have just been printed.
        module = fill_from_source(ModuleType(path.stem), path, dict(options.define), Checks(), backend, is_tunable)
    return getattr(module, options.function)


def _arguments(options: argparse.Namespace, ours: Any, function: Definition, dtypes: tuple[str, ...]) -> list[Any]:
    from shapescript import samples
    from shapescript.commands.inputs import arguments_for

    sample = functools.partial(samples.sample_arguments, function, make=samples.random_tensor, dtypes=dtypes)
    return arguments_for(ours._spec, dict(options.sizes), options.inputs, sample)


def _failure(options: argparse.Namespace, error: Exception) -> UsageError:
    inputs = f"the inputs in {options.inputs}" if options.inputs else "random inputs of these sizes"
    return UsageError(f"the call fails on {inputs}: {error}")


def bench(options: argparse.Namespace) -> int:
    _, function, dtypes = _chosen(options)
    import copy

    import torch

    from shapescript import timing

    ours, eager = _loaded(options), _loaded(options, "torch")
    arguments = _arguments(options, ours, function, dtypes)

    def result(call: Any) -> Any:
        with torch.random.fork_rng(devices=[]):  # Both calls draw the same random numbers.
            return call(*copy.deepcopy(arguments))

    try:
        if timing.difference(result(ours), result(eager)) > 1:
            terminal.say("error", "the results differ from eager PyTorch's by more than rounding, so nothing was timed")
            return 1
    except _FAILURES as error:
        raise _failure(options, error) from None
    compiled, baseline = timing.compare_speed([lambda: ours(*arguments), eager._unchecked(arguments)])
    print(
        f"ShapeScript {timing.show_time(compiled)}, eager PyTorch {timing.show_time(baseline)}: {baseline / compiled:.2f}x"
    )
    return 0


def _stored_call(options: argparse.Namespace) -> tuple[Any, list[Any]]:
    """Gives the function of a `.ssx` file that the command names, and its arguments."""
    from shapescript.api import load
    from shapescript.commands.inputs import arguments_for, sample_from_spec
    from shapescript.runtime.native import NativeFunction

    functions = {name: x for name, x in vars(load(options.file)).items() if isinstance(x, NativeFunction)}
    if options.function not in functions:
        raise UsageError(
            f"{options.file} has no function `{options.function}`; it has {', '.join(functions) or 'none'}"
        )
    ours, dtypes = functions[options.function], dict(options.define)
    for name, dtype in dtypes.items():
        if name not in ours._spec.variables or dtype not in DTYPES:
            raise UsageError(f"{options.file} is already compiled, so `-D` can only choose a dtype variable's dtype")
    sample = functools.partial(sample_from_spec, ours._spec, dtypes)
    return ours, arguments_for(ours._spec, dict(options.sizes), options.inputs, sample)


def _profiled(options: argparse.Namespace) -> Profile:
    """The first call compiles, and the second tells how many to average over."""
    import contextlib
    import sys
    import time

    import torch
    from torch.utils._pytree import tree_map_only

    from shapescript import api, tuner

    if options.file.endswith(".ssx"):
        ours, arguments = _stored_call(options)
    else:
        _, function, dtypes = _chosen(options)
        arguments = _arguments(options, ours := _loaded(options), function, dtypes)
    device = options.device or ("cuda" if "cuda" in ours._devices and torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("PyTorch finds no GPU to profile on; `shapescript doctor` says more")
    step = tuner.step_of(ours, tree_map_only(torch.Tensor, lambda x: x.to(device), arguments), options.grad)
    with contextlib.redirect_stdout(sys.stderr):  # What the program prints must not spoil the JSON.
        step()
        api.synchronize()
        start = time.perf_counter()
        step()
        api.synchronize()
        repeats = min(max(int(_PROFILED_SECONDS / (time.perf_counter() - start)), 1), _MOST_REPEATS)
        with api.profile(repeats) as recorded:
            for _ in range(repeats):
                step()
    return recorded


def profile(options: argparse.Namespace) -> None:
    import json

    if options.html and options.html.is_dir():
        raise UsageError(f"the output {options.html} is a folder")
    if options.html and options.html.suffix in (".ss", ".ssx", ".safetensors"):
        raise UsageError(f"the page would take the place of {options.html}; give it a name that ends in .html")
    try:
        recorded = _profiled(options)
    except ArtifactError as error:
        raise UsageError(str(error)) from None
    except _FAILURES as error:
        raise _failure(options, error) from None
    found = recorded.to_json()
    if options.grad and not any(x["pass"] == "backward" for x in found["functions"]):
        raise UsageError(f"`{options.function}` has no gradient: no float that it gives depends on one that it takes")
    if options.html:
        options.html.parent.mkdir(parents=True, exist_ok=True)
        recorded.write_html(options.html)
    write_output(f"{json.dumps(found, indent=2) if options.format == 'json' else recorded}\n", None)


def _launch_to_json(launch: Launch) -> Json:
    ptx = launch.code.ptx
    signs = {"tensor cores": "mma", "TMA": "cp.async.bulk", "asynchronous loads": "cp.async.c"}
    return {
        "lines": list(launch.kernel.lines),
        "blocks": launch.blocks,
        "threads": launch.code.threads,
        "registers": launch.code.registers,
        "shared_bytes": launch.code.shared_bytes,
        "allocated_bytes": launch.allocated_bytes,
        "pass": launch.role,
        "plan": launch.kernel.triton.plan,
        "uses": [name for name, instruction in signs.items() if instruction in ptx],
    }


def _table(launches: Sequence[Json], title: str) -> str:
    """Lists launches as text. Those that are alike, as a loop makes them, share a row."""
    rows: dict[tuple[str, ...], int] = {}
    for x in launches:
        numbers = [f"{x[key]:,}" for key in ("blocks", "threads", "registers", "shared_bytes")]
        row = (*numbers, x["pass"], x["plan"], ", ".join(x["lines"]))
        rows[row] = rows.get(row, 0) + 1
    heads = ("times", "blocks", "threads", "registers", "shared bytes", "pass", "plan", "lines")
    cells = [heads, *((f"{times:,}", *row) for row, times in rows.items())]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(
            x.rjust(n) if i < 5 else x.ljust(n) for i, (x, n) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
    peak = max((x["allocated_bytes"] for x in launches), default=0)
    summary = f"{title}: {len(launches):,} launch{'es' * (len(launches) != 1)}, and at most {peak / 2**20:,.1f} MiB"
    return "\n".join([summary, *lines * bool(launches)])


def launches(options: argparse.Namespace) -> None:
    _, function, dtypes = _chosen(options)
    import json

    from shapescript import ahead_of_time, modules, samples
    from shapescript.runtime.abi import ARCHITECTURES
    from shapescript.runtime.call import dry_run

    entries = ahead_of_time.training_entries(function, dtypes) if options.grad else []
    if options.grad and not entries:
        raise UsageError(f"`{options.function}` gives no floats, so it has no gradient")
    arguments = samples.sample_arguments(
        function, dict(options.sizes), lambda type_: dry_run.ShapeOnly(samples.shape_of(type_)), dtypes
    )
    multiprocessors = options.multiprocessors or ARCHITECTURES[options.arch].multiprocessors
    gpu, ours = (
        dry_run.ImaginedGpu(options.arch, multiprocessors, options.tf32, functools.cache(modules.assemble)),
        _loaded(options),
    )
    leaves = list(ours._flatten(arguments, {}))
    if ours._spec.is_random:
        leaves[-1] = dry_run.ShapeOnly(())
    try:
        dry_entries = dry_run.DryEntries(ours._executable.entries, Checks().values, gpu)
        dry_entries.call(dtypes, leaves, entries[-1] if entries else None)
    except dry_run.TooManyLaunches as error:
        raise UsageError(str(error)) from None
    except (*_FAILURES, OverflowError) as error:
        if not gpu.guesses:
            raise UsageError(f"the call fails at these sizes: {error}") from None
        terminal.say("note", f"the list ends where the call fails: {error}")
    if gpu.guesses:
        terminal.say("note", f"the call waits for {count(gpu.guesses, 'value')}, and each was taken to be 1 or true")
    found = list(map(_launch_to_json, gpu.launches))
    title = f"{options.function} on {options.arch} with {multiprocessors} multiprocessors"
    write_output((json.dumps(found, indent=2) if options.format == "json" else _table(found, title)) + "\n", None)


def tune(options: argparse.Namespace) -> None:
    module, function, dtypes = _chosen(options)
    import torch

    from shapescript import cache, samples, timing, tuner, tunings
    from shapescript.frontend.emit.interface import describe_module
    from shapescript.runtime.ssx.compiled import entry_name

    device = options.device or ("cuda" if "cuda" in module.devices and torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("PyTorch finds no GPU to tune for; `shapescript doctor` says more")
    if options.tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    arguments = samples.sample_arguments(
        function, dict(options.sizes), lambda type_: samples.random_tensor(type_).to(device), dtypes
    )
    step = tuner.step_of(ours := _loaded(options, is_tunable=True), arguments, options.grad)
    try:
        step()
    except _FAILURES as error:
        raise UsageError(f"the call fails on random inputs of these sizes: {error}") from None
    entries = list(tuner.loaded_entries(ours, arguments))
    with terminal.progress() as show:
        before, after = tuner.search(entries, tuner.timer(step, device), lambda *done: show(terminal.bar(*done)))
    for tuned in entries:
        key = (entry_name(options.function, tuned.training), dtypes, device)
        if not tunings.keep(describe_module(module), key, tuned.to_json()):
            raise UsageError(f"the result cannot be kept in {cache.folder()}; set SHAPESCRIPT_CACHE to another folder")
        for choice, pick in itertools.compress(zip(tuned.entry.code.choices, tuned.picks, strict=True), tuned.picks):
            print(f"{', '.join(choice['lines'])}: {choice['candidates'][pick - 1]}")
    changes = any(any(tuned.picks) for tuned in entries)
    outcome = f"{timing.show_time(before)} before, {timing.show_time(after)} tuned: {before / after:.2f}x"
    outcome = outcome if changes else f"{timing.show_time(after)}, and no candidate is faster"
    print(f"{options.function} on {entries[0].entry.architecture}: {outcome}")
