"""The pages that `shapescript explain` prints, which are the sections of `explanations.md`."""

from __future__ import annotations

from pathlib import Path


def explanations() -> dict[str, str]:
    sections = Path(__file__).with_name("explanations.md").read_text(encoding="utf-8").split("\n## ")[1:]
    return {section.partition(":")[0]: section.strip() for section in sections}
