"""The language server's error codes and exit status, for messages that a proper client would not send."""

import json
import re
import subprocess
import sysconfig
from pathlib import Path

HOVER = {"textDocument": {"uri": "file:///a.ss"}, "position": {"line": 0, "character": 0}}
OPEN = {"textDocument": {"uri": "file:///a.ss", "languageId": "shapescript", "version": 1, "text": "dim"}}


def message(method, params=None, **id_):
    return json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **id_})


def serve(*messages):
    """Gives the exit status, standard error, and each answer's id and error code."""
    data = "".join(f"Content-Length: {len(text)}\r\n\r\n{text}" for text in messages).encode()
    command = [Path(sysconfig.get_path("scripts"), "shapescript"), "lsp"]
    done = subprocess.run(command, input=data, capture_output=True, timeout=60)
    answers = map(json.loads, re.split(rb"Content-Length: .*?\r\n\r\n", done.stdout, flags=re.DOTALL)[1:])
    return done.returncode, done.stderr, [(answer["id"], answer.get("error", {}).get("code")) for answer in answers]


def test_messages_out_of_turn_and_a_proper_end():
    assert serve(
        message("textDocument/hover", HOVER, id=1),
        message("textDocument/didOpen", OPEN),
        message("initialize", {"capabilities": {}}, id=2),
        message("initialize", {"capabilities": {}}, id=3),
        message("shutdown", id=4),
        message("textDocument/hover", HOVER, id=5),
        message("textDocument/didOpen", OPEN),
        message("exit"),
    ) == (0, b"", [(1, -32002), (2, None), (3, -32600), (4, None), (5, -32600)])


def test_malformed_requests_and_an_exit_with_no_shutdown():
    status, _, answers = serve(
        message("initialize", {"capabilities": {}}, id=1),
        "{no JSON",
        message("textDocument/hover", {}, id=2),
        message("no/such", id=3),
        message("exit"),
    )
    assert (status, answers) == (1, [(1, None), (None, -32700), (2, -32602), (3, -32601)])
