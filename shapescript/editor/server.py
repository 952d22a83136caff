"""`shapescript lsp`: answers an editor's requests from the analyses of its open files."""

from __future__ import annotations

import gc
import json
import os
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lsprotocol import types as lsp
from pygls import uris
from pygls.exceptions import JsonRpcException, JsonRpcParseError
from pygls.lsp.server import LanguageServer

from shapescript.editor.analysis import Analysis
from shapescript.editor.completion import completions
from shapescript.editor.lifecycle import Lifecycle
from shapescript.editor.names import Cursor, Meaning
from shapescript.frontend.diagnostics import CompileError, Diagnostic
from shapescript.frontend.formatter import format_source
from shapescript.frontend.source import Source, Span
from shapescript.frontend.syntax import nodes as s
from shapescript.frontend.syntax.reading import read_source

_KINDS = {
    "variable": lsp.CompletionItemKind.Variable,
    "axis": lsp.CompletionItemKind.TypeParameter,
    "field": lsp.CompletionItemKind.Field,
    "function": lsp.CompletionItemKind.Function,
    "constant": lsp.CompletionItemKind.Constant,
    "type": lsp.CompletionItemKind.Struct,
    "file": lsp.CompletionItemKind.Module,
    "keyword": lsp.CompletionItemKind.Keyword,
}


class _Server(LanguageServer):
    protocol: Lifecycle

    def __init__(self) -> None:
        # Edits come whole: pygls would apply a partial one by Python's line breaks, which are more than an editor's.
        super().__init__("shapescript", version("shapescript"), lsp.TextDocumentSyncKind.Full, protocol_cls=Lifecycle)
        self.analyses: dict[str, Analysis] = {}
        self.open_files: dict[str, str] = {}  # This has the URI of each open file, by its path.

    def report_server_error(self, error: Exception, source: Any) -> None:
        if isinstance(error, json.JSONDecodeError) and source is JsonRpcException:
            self.protocol.refuse(None, JsonRpcParseError(str(error)))
        else:
            super().report_server_error(error, source)

    def source(self, uri: str) -> Source:
        return Source(_path(uri), self.workspace.get_text_document(uri).source)

    def read(self, path: str | Path) -> Source:
        """Reads an imported file. If it is open, that is the text in the editor, saved or not."""
        uri = self.open_files.get(os.path.abspath(path))
        return self.source(uri) if uri else read_source(path)

    def analyse(self, uri: str) -> Analysis:
        """Checks an open file.

        Its program's main file is unknown, so imports may start from any folder above it in the workspace.
        """
        workspaces = [_path(each) for each in (*self.workspace.folders, self.workspace.root_uri) if each]
        roots = [folder for folder in Path(_path(uri)).parents if any(map(folder.is_relative_to, workspaces))]
        return Analysis(self.source(uri), self.read, roots)

    def analysis(self, document: lsp.TextDocumentIdentifier) -> Analysis:
        return self.analyses.get(document.uri) or self.analyse(document.uri)

    def refresh(self, uri: str) -> None:
        analysis = self.analyses[uri] = self.analyse(uri)
        found = [self.diagnostic(each) for each in _diagnostics(analysis)]
        edition = self.workspace.get_text_document(uri).version
        self.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, found, edition))

    def refresh_importers(self, changed: str | None = None) -> None:
        for uri, analysis in list(self.analyses.items()):
            # A file with errors may have failed to read the one that changed.
            may_depend = not changed or _path(changed) in analysis.program.modules or analysis.program.diagnostics
            if uri != changed and may_depend and any(isinstance(item, s.Import) for item in analysis.items):
                self.refresh(uri)

    def offset(self, source: Source, position: lsp.Position) -> int:
        place = self.workspace.position_codec.position_from_client_units(source.lines, position)
        line = source.lines[place.line]
        is_past_end = position.character >= self.workspace.position_codec.client_num_units(line)
        return sum(len(before) + 1 for before in source.lines[: place.line]) + (
            len(line) if is_past_end else place.character
        )

    def position(self, source: Source, offset: int) -> lsp.Position:
        line, column = source.position(offset)
        return lsp.Position(
            line - 1, self.workspace.position_codec.client_num_units(source.lines[line - 1][: column - 1])
        )

    def range(self, span: Span) -> lsp.Range:
        return lsp.Range(self.position(span.source, span.start), self.position(span.source, span.end))

    def location(self, span: Span) -> lsp.Location:
        path = os.path.abspath(span.source.file)
        return lsp.Location(self.open_files.get(path) or Path(path).as_uri(), self.range(span))

    def cursor(self, at: lsp.HoverParams | lsp.DefinitionParams | lsp.CompletionParams) -> Cursor:
        analysis = self.analysis(at.text_document)
        return Cursor(analysis, self.offset(analysis.source, at.position))

    def diagnostic(self, found: Diagnostic) -> lsp.Diagnostic:
        notes = [f"{kind}: {text}" for kind, text in (("note", found.note), ("help", found.help)) if text]
        return lsp.Diagnostic(
            range=self.range(found.span),
            message="\n".join([found.message, *notes]),
            severity=lsp.DiagnosticSeverity.Error if found.severity == "error" else lsp.DiagnosticSeverity.Warning,
            code=found.code,
            source="shapescript",
            related_information=[
                lsp.DiagnosticRelatedInformation(self.location(at), text) for at, text in found.labels
            ],
        )


def _path(uri: str) -> str:
    """Returns the path of a document. A buffer that is not a file gets a name in the current folder."""
    return os.path.abspath(uris.to_fs_path(uri) or uri.replace("/", "-"))


def _diagnostics(analysis: Analysis) -> Iterator[Diagnostic]:
    """Yields a file's own diagnostics.

    The first error of each other file is shown at an import, as it would go unseen.
    """
    imports = [item.module for item in analysis.items if isinstance(item, s.Import)]
    seen = set()
    for found in analysis.program.diagnostics:
        path = Path(found.span.source.path)
        if found.span.source is analysis.source:
            yield found
        elif found.severity == "error" and path not in seen:
            seen.add(path)
            read = analysis.module.imports if analysis.module else {}
            direct = (name for name in imports if name.text in read and read[name.text].source is found.span.source)
            name = next(direct, imports[0])
            yield Diagnostic(found.code, f"`{path.name}` has errors", name.span, [(found.span, found.message)])


def _markdown(meaning: Meaning) -> lsp.MarkupContent:
    return lsp.MarkupContent(
        lsp.MarkupKind.Markdown, f"```shapescript\n{meaning.declaration}\n```\n{meaning.doc or ''}"
    )


def _opened(ls: _Server, params: lsp.DidOpenTextDocumentParams) -> None:
    ls.open_files[_path(params.text_document.uri)] = params.text_document.uri
    _changed(ls, params)


def _changed(ls: _Server, params: lsp.DidOpenTextDocumentParams | lsp.DidChangeTextDocumentParams) -> None:
    ls.refresh(params.text_document.uri)
    ls.refresh_importers(params.text_document.uri)
    gc.collect()


def _closed(ls: _Server, params: lsp.DidCloseTextDocumentParams) -> None:
    uri = params.text_document.uri
    ls.open_files.pop(_path(uri), None)
    ls.analyses.pop(uri, None)
    ls.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, []))
    ls.refresh_importers()


def _changed_on_disk(ls: _Server, params: object) -> None:
    ls.refresh_importers()


def _fixes(ls: _Server, params: lsp.CodeActionParams) -> list[lsp.CodeAction]:
    analysis = ls.analysis(params.text_document)
    start, end = (ls.offset(analysis.source, position) for position in (params.range.start, params.range.end))
    return [
        lsp.CodeAction(
            title=f"Replace with `{found.replacement}`",
            kind=lsp.CodeActionKind.QuickFix,
            diagnostics=[ls.diagnostic(found)],
            is_preferred=True,
            edit=lsp.WorkspaceEdit({params.text_document.uri: [lsp.TextEdit(ls.range(found.span), found.replacement)]}),
        )
        for found in _diagnostics(analysis)
        if found.replacement is not None and found.span.start <= end and start <= found.span.end
    ]


def _hints(ls: _Server, params: lsp.InlayHintParams) -> list[lsp.InlayHint]:
    analysis = ls.analysis(params.text_document)
    start, end = (ls.offset(analysis.source, position) for position in (params.range.start, params.range.end))
    return [
        lsp.InlayHint(ls.position(analysis.source, offset), f": {shown}", lsp.InlayHintKind.Type)
        for offset, shown in analysis.hints()
        if start <= offset <= end
    ]


def _hover(ls: _Server, params: lsp.HoverParams) -> lsp.Hover | None:
    cursor = ls.cursor(params)
    if meaning := cursor.meaning():
        return lsp.Hover(_markdown(meaning), ls.range(cursor.word))
    if (span := cursor.expression()) and (shown := cursor.analysis.show_type(span)):
        return lsp.Hover(_markdown(Meaning("", "variable", shown)), ls.range(span))
    return None


def _definition(ls: _Server, params: lsp.DefinitionParams) -> lsp.Location | None:
    meaning = ls.cursor(params).meaning()
    return ls.location(meaning.span) if meaning and meaning.span else None


def _complete(ls: _Server, params: lsp.CompletionParams) -> list[lsp.CompletionItem]:
    return [
        lsp.CompletionItem(each.name, kind=_KINDS[each.kind], detail=each.declaration or None, documentation=each.doc)
        for each in completions(ls.cursor(params))
    ]


def _format(ls: _Server, params: lsp.DocumentFormattingParams) -> list[lsp.TextEdit] | None:
    source = ls.analysis(params.text_document).source
    try:
        text = format_source(source)
    except CompileError:  # The diagnostics already say why.
        return None
    return [] if text == source.text else [lsp.TextEdit(ls.range(Span(source, 0, len(source.text))), text)]


_FEATURES: list[tuple[str, Callable[..., object], object]] = [
    (lsp.TEXT_DOCUMENT_DID_OPEN, _opened, None),
    (lsp.TEXT_DOCUMENT_DID_CHANGE, _changed, None),
    (lsp.TEXT_DOCUMENT_DID_CLOSE, _closed, None),
    (lsp.WORKSPACE_DID_CHANGE_WATCHED_FILES, _changed_on_disk, None),
    (lsp.TEXT_DOCUMENT_CODE_ACTION, _fixes, lsp.CodeActionOptions([lsp.CodeActionKind.QuickFix])),
    (lsp.TEXT_DOCUMENT_INLAY_HINT, _hints, None),
    (lsp.TEXT_DOCUMENT_HOVER, _hover, None),
    (lsp.TEXT_DOCUMENT_DEFINITION, _definition, None),
    (lsp.TEXT_DOCUMENT_COMPLETION, _complete, lsp.CompletionOptions(trigger_characters=["."])),
    (lsp.TEXT_DOCUMENT_FORMATTING, _format, None),
]


def serve() -> None:
    server = _Server()
    for name, handler, options in _FEATURES:
        server.feature(name, options)(handler)
    # Each edit leaves an analysis as garbage. It is collected after that edit's answer, and not in the middle of a later one.
    gc.freeze()
    gc.set_threshold(100_000)
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:  # pygls closes the stream that it is given.
        server.start_io(stdout=output)
    if server.protocol.has_left_early:
        sys.exit(1)
