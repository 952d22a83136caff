from collections.abc import Callable
from typing import Any

class Entry:
    def __init__(
        self,
        library: bytes,
        leaves: list[Any],
        generics: list[str],
        value_checks: bool,
        fail: Callable[..., object],
        call_extern: Callable[..., object],
        launcher: object | None,
    ) -> None: ...
    def run(self, arguments: tuple[Any, ...], /) -> Any: ...

def supported_cpus() -> list[str]: ...
