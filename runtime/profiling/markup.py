"""Builds the profiler's page as a tree of elements, so that whatever text goes into it stays text."""

from __future__ import annotations

from xml.etree.ElementTree import Element


def element(tag: str, *content: Element | str, **attributes: object) -> Element:
    """An attribute's `_` stands for `-`, and `class_` is `class`."""
    made = Element(tag, {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    for part in content:
        if not isinstance(part, str):
            made.append(part)
        elif len(made):
            made[-1].tail = (made[-1].tail or "") + part
        else:
            made.text = (made.text or "") + part
    return made
