"""Made the files in this folder, with ShapeScript at commit abd0d00 and PyTorch 2.13.0. Never make them again."""

import os
import pickle
from pathlib import Path

import torch

import shapescript
from shapescript import commands

os.chdir(Path(__file__).parent)
HERE = Path("/proc/self/cwd")  # A pickled function holds an absolute path, and this one is right in any clone.
model, compiled = shapescript.load(HERE / "model.ss"), shapescript.load(HERE / "../version1/model.ssx")
weights = shapescript.init_weights(model.Net, lambda key, shape: torch.full(shape, 3.0) if shape else torch.tensor(7))

assert commands.shapescript(["build", "model.ss", "-o", "built.py"]) == 0
shapescript.save_weights("net.safetensors", weights, model.Net, {"epoch": 4})
torch.save(weights, "net.pt")


def raised(action):
    try:
        action()
    except Exception as error:
        return error


errors = ("ShapeError", "DTypeError", "DeviceError", "DomainError", "ArtifactError")
pickles = {
    "functions": {
        "file": model.counted,
        "ssx": compiled.scaled,
        "text": shapescript.compile("dim K = 2\nfn f(x: [n]) -> [n] = x * K", define={"K": 5}, backend="torch").f,
        "built": __import__("built").counted,
    },
    "structs": {"type": model.Net, "value": model.Summary(1.5, 2)},
    "errors": [getattr(shapescript, name)(name) for name in errors],
    "compile_error": raised(lambda: shapescript.compile("fn f(x: [n], y: [m]) -> [n] = x + y")),
}
for name, value in pickles.items():
    Path(f"{name}.pickle").write_bytes(pickle.dumps(value))


class Both(torch.nn.Module):
    def forward(self, x, calls):
        return model.counted(compiled.scaled(x, [{"gain": x[0]}, {"gain": x[1]}])[0].flatten(), calls)


program = torch.export.export(Both(), (torch.ones(2, 2), torch.tensor(0)))
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)
torch.export.save(program, "program.pt2")
