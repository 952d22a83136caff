"""Times the pretrained examples against `transformers` in eager mode, after comparing their results.

Usage: python pretrained.py [gpt2 | smollm2 | vit | costs]...
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import peaks
import torch
import transformers
from costs import in_new_process

from shapescript.timing import compare_speed, difference

EXAMPLES = Path(__file__).parents[1] / "examples/pretrained"
sys.path.append(str(EXAMPLES))
import checkpoints  # noqa: E402
from generate import generate  # noqa: E402

PROMPT, NEW_TOKENS, ROUNDS = 8, 32, 3
FIRST_CALL = """
import re, time, torch
def status(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read()).group(1)) * 1024
before = status("VmRSS")
import shapescript
program = shapescript.load({source!r})
weights = shapescript.load_weights({file!r}, program.Model).requires_grad_(False)
start = time.perf_counter()
program.logits(torch.arange(128)[None], weights)
share = (status("VmHWM") - before) / sum(x.nbytes for x in weights.parameters())
print(f"{{time.perf_counter() - start:.1f}} s, and {{share:.3f}} times the weights' memory")
"""


def report(title: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    own, original = compare_speed([ours, theirs], ROUNDS)
    print(f"| {title} | {own * 1e3:.1f} ms | {original * 1e3:.1f} ms | {original / own:.2f} |", flush=True)


def decoder(name: str) -> None:
    folder, ids = checkpoints.download(name), torch.arange(1000, 1128)[None]
    program, weights = checkpoints.load(name, folder)
    wide = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert difference(program.logits(ids, weights), wide(ids).logits) <= 1
    original = wide.to(next(weights.parameters()).dtype)
    for some, title in ((ids, "128 tokens"), (ids[:, :1], "1 token")):
        report(
            f"{name}, logits of {title}",
            lambda some=some: program.logits(some, weights),
            lambda some=some: original(some, use_cache=False),
        )

    prompt, lengths = ids[:, :PROMPT], {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    # A step reads every weight but GPT-2's table of positions.
    memory = torch.ones(sum(x.nbytes for key, x in weights.named_parameters() if key != "wpe.weight") // 4)
    own, theirs, read = compare_speed(
        [
            lambda: list(generate(program, weights, prompt, NEW_TOKENS)),
            lambda: original.generate(prompt, do_sample=False, **lengths),
            lambda: peaks.read_through(memory),
        ],
        rounds=1 + ROUNDS // 2,
    )
    print(
        f"| {name}, generating | {NEW_TOKENS / own:.0f} tokens/s | {NEW_TOKENS / theirs:.0f} tokens/s "
        f"| {theirs / own:.2f} | {read * NEW_TOKENS / own:.0%} of {memory.nbytes / read / 1e9:.0f} GB/s |"
    )


def vit() -> None:
    folder, images = checkpoints.download("vit"), torch.rand(1, 3, 224, 224) * 2 - 1
    program, weights = checkpoints.load("vit", folder)
    original = transformers.AutoModelForImageClassification.from_pretrained(folder)
    assert difference(program.logits(images, weights), original(images).logits) <= 1
    report("vit, 1 image", lambda: program.logits(images, weights), lambda: original(images))


def costs() -> None:
    file = checkpoints.download("gpt2") / "model.safetensors"
    script = FIRST_CALL.format(source=str(EXAMPLES / "gpt2.ss"), file=str(file))
    with tempfile.TemporaryDirectory() as cache:
        print("\nGPT-2's first call on 128 tokens, with an empty cache:", in_new_process(script, cache))
        print("the same with a warm cache:", in_new_process(script, cache))


@torch.no_grad()
def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parts = {"gpt2": lambda: decoder("gpt2"), "smollm2": lambda: decoder("smollm2"), "vit": vit, "costs": costs}
    print("| Case | ShapeScript | transformers | Times as fast | Share of memory bandwidth |\n|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
