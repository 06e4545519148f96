"""pygls's own client, talking to `icdsl lsp` in another process."""

import asyncio
import sys
from collections import defaultdict

from lsprotocol import types
from pygls.lsp.client import LanguageClient

#: Only a server that hangs takes this many seconds.
PATIENCE = 120


class Editor:
    """In a text, `|` marks the cursor."""

    def __init__(self, folder):
        self.folder, self.loop, self.version = folder, asyncio.new_event_loop(), 0
        self.published, self.messages, self.open_files = defaultdict(asyncio.Queue), [], set()
        self.client = LanguageClient("tests", "1")
        self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda p: self.published[p.uri].put_nowait(p))
        self.client.feature(types.WINDOW_SHOW_MESSAGE)(lambda params: self.messages.append(params.message))
        self.wait(self.client.start_io(sys.executable, "-m", "icdsl", "lsp", "--stdio"))
        params = types.InitializeParams(types.ClientCapabilities(), root_uri=folder.as_uri())
        self.capabilities = self.ask("initialize", params).capabilities

    def wait(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, PATIENCE))

    def ask(self, method, params):
        return self.wait(getattr(self.client, f"{method}_async")(params))

    def tell(self, method, params):
        async def send():
            getattr(self.client, f"text_document_did_{method}")(params)

        self.wait(send())

    def uri(self, name):
        return name if ":" in name else (self.folder / name).as_uri()

    def write(self, name, text):
        """Opens the file with this text, or replaces its text."""
        self.version += 1
        if name in self.open_files:
            self.change(name, types.TextDocumentContentChangeWholeDocument(text))
        else:
            self.open_files.add(name)
            item = types.TextDocumentItem(self.uri(name), "icn", self.version, text)
            self.tell("open", types.DidOpenTextDocumentParams(item))

    def edit(self, name, start, end, text):
        self.version += 1
        place = types.Range(types.Position(*start), types.Position(*end))
        self.change(name, types.TextDocumentContentChangePartial(place, text))

    def change(self, name, change):
        document = types.VersionedTextDocumentIdentifier(version=self.version, uri=self.uri(name))
        self.tell("change", types.DidChangeTextDocumentParams(document, [change]))

    def save(self, name):
        self.tell("save", types.DidSaveTextDocumentParams(types.TextDocumentIdentifier(self.uri(name))))

    def close(self, name):
        self.open_files.remove(name)
        self.tell("close", types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(self.uri(name))))

    def diagnostics(self, name, codes=None):
        """The next that are published or, given their codes, the next with those."""
        while True:
            found = list(self.wait(self.published[self.uri(name)].get()).diagnostics)
            if codes in (None, [each.code for each in found]):
                return found

    def at(self, method, name, text):
        before, _, after = text.partition("|")
        self.write(name, before + after)
        column = len(before.rpartition("\n")[2].encode("utf-16-le")) // 2
        return self.request(method, name, before.count("\n"), column)

    def request(self, method, name, line, column):
        params = getattr(types, f"{method.title()}Params")
        document, position = types.TextDocumentIdentifier(self.uri(name)), types.Position(line, column)
        return self.ask(f"text_document_{method}", params(text_document=document, position=position))

    def format(self, name):
        document, options = types.TextDocumentIdentifier(self.uri(name)), types.FormattingOptions(4, False)
        return self.ask("text_document_formatting", types.DocumentFormattingParams(document, options))

    def quit(self):
        async def leave():
            await self.client.shutdown_async(None)
            self.client.exit(None)
            await self.client.stop()

        self.wait(leave())
        self.loop.close()
        return self.client._server.returncode
