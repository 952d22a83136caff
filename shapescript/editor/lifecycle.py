"""The protocol's rules on when a message may come, and its error codes. pygls would leave such requests unanswered."""

from __future__ import annotations

from typing import Any

from lsprotocol import types as lsp
from pygls.exceptions import JsonRpcException, JsonRpcInvalidParams, JsonRpcInvalidRequest, JsonRpcServerNotInitialized
from pygls.protocol import LanguageServerProtocol


class Lifecycle(LanguageServerProtocol):
    has_left_early = False  # Whether `exit` came with no `shutdown` before it.

    def refuse(self, request: Any, error: JsonRpcException) -> None:
        """Answers a request with an error.

        Its id is None if that is unknown, which pygls's own answer would leave out.
        """
        self._send_data({"jsonrpc": self.VERSION, "id": request, "error": error.to_response_error()})

    def _why_not(self, method: str) -> JsonRpcException | None:
        if self._shutdown:
            return JsonRpcInvalidRequest("the server has shut down")
        if method == lsp.INITIALIZE:
            return None if self._workspace is None else JsonRpcInvalidRequest("the server is already initialized")
        return JsonRpcServerNotInitialized("`initialize` must come first") if self._workspace is None else None

    def structure_message(self, data: dict[str, Any]) -> Any:
        try:
            return super().structure_message(data)
        except JsonRpcInvalidParams:
            if "id" not in data or "method" not in data:
                raise
            wrong = JsonRpcInvalidParams(f"these are not the parameters of `{data['method']}`")
            self.refuse(data["id"], self._why_not(data["method"]) or wrong)
            return None

    def handle_message(self, message: Any) -> None:
        method = getattr(message, "method", None)
        if method == lsp.EXIT:
            self.has_left_early = not self._shutdown
        elif method and (error := self._why_not(method)):
            if hasattr(message, "id"):  # A notification gets no answer.
                self.refuse(message.id, error)
            return
        if message is not None:
            super().handle_message(message)
