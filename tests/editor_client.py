"""An editor, as far as the language server can tell: pygls's client, talking to `shapescript lsp` over pipes."""

import asyncio
import sysconfig
from collections import defaultdict
from pathlib import Path

from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient


class Editor:
    def __init__(self, encoding="utf-16"):
        self.loop, self.client = asyncio.new_event_loop(), LanguageClient("tests", "1")
        self.encoding, self.texts, self.published, self.complaints = encoding, {}, defaultdict(asyncio.Queue), []
        self.client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda p: self.published[p.uri].put_nowait(p))
        self.client.feature(lsp.WINDOW_SHOW_MESSAGE)(lambda p: self.complaints.append(p.message))

    def wait(self, start):
        async def run():
            return await asyncio.wait_for(start(), 60)

        return self.loop.run_until_complete(run())

    def __enter__(self):
        self.wait(lambda: self.client.start_io(str(Path(sysconfig.get_path("scripts"), "shapescript")), "lsp"))
        abilities = lsp.ClientCapabilities(general=lsp.GeneralClientCapabilities(position_encodings=[self.encoding]))
        self.wait(lambda: self.client.initialize_async(lsp.InitializeParams(abilities)))
        self.client.initialized(lsp.InitializedParams())
        return self

    def __exit__(self, *_):
        self.wait(lambda: self.client.shutdown_async(None))
        self.client.exit(None)
        self.wait(self.client.stop)
        self.loop.close()
        assert self.complaints == []

    def diagnostics(self, uri):
        """The next that the server sends."""
        return list(self.wait(self.published[uri].get).diagnostics)

    def write(self, uri, text):
        """Opens or changes a buffer, and gives its diagnostics."""
        if uri in self.texts:
            change = lsp.TextDocumentContentChangeWholeDocument(text)
            document = lsp.VersionedTextDocumentIdentifier(version=2, uri=uri)
            self.client.text_document_did_change(lsp.DidChangeTextDocumentParams(document, [change]))
        else:
            item = lsp.TextDocumentItem(uri, "shapescript", 1, text)
            self.client.text_document_did_open(lsp.DidOpenTextDocumentParams(item))
        self.texts[uri] = text
        return self.diagnostics(uri)

    def close(self, uri):
        del self.texts[uri]
        self.client.text_document_did_close(lsp.DidCloseTextDocumentParams(lsp.TextDocumentIdentifier(uri)))
        return self.diagnostics(uri)

    def ask(self, feature, parameters, uri, **more):
        request = getattr(self.client, f"text_document_{feature}_async")
        return self.wait(lambda: request(parameters(text_document=lsp.TextDocumentIdentifier(uri), **more)))

    def hints(self, uri):
        everything = lsp.Range(lsp.Position(0, 0), lsp.Position(self.texts[uri].count("\n") + 1, 0))
        return self.ask("inlay_hint", lsp.InlayHintParams, uri, range=everything)

    def position(self, before):
        """Of the end of a text."""
        codec, unit = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2)}[self.encoding]
        return lsp.Position(before.count("\n"), len(before.rpartition("\n")[2].encode(codec)) // unit)

    def offset(self, text, position):
        return next(i for i in range(len(text) + 1) if self.position(text[:i]) == position)
