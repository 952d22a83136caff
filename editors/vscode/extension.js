// Starts `shapescript lsp` for .ss files.
const fs = require("node:fs");
const path = require("node:path");
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

function serverCommand() {
  const folders = vscode.workspace.workspaceFolders ?? [];
  const local = folders.map((folder) => path.join(folder.uri.fsPath, ".venv", "bin", "shapescript"));
  return vscode.workspace.getConfiguration("shapescript").get("path") || local.find(fs.existsSync) || "shapescript";
}

exports.activate = async (context) => {
  const command = serverCommand();
  const fileEvents = vscode.workspace.createFileSystemWatcher("**/*.ss");
  const documentSelector = ["file", "untitled"].map((scheme) => ({ scheme, language: "shapescript" }));
  context.subscriptions.push(fileEvents);
  client = new LanguageClient(
    "shapescript",
    "ShapeScript",
    { command, args: ["lsp"] },
    { documentSelector, synchronize: { fileEvents } },
  );
  try {
    await client.start();
  } catch {
    vscode.window.showErrorMessage(`Cannot run "${command} lsp". Set shapescript.path to the shapescript command.`);
  }
};

exports.deactivate = () => (client?.isRunning() ? client.stop() : undefined);
