"""Times published models, as `transformers` has them, under `torch.compile` and in the runtimes that people deploy with.

OpenVINO and ONNX Runtime take part if the `bench` extra is installed. All compute in f32.
"""

import importlib.util
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from shapescript.importer.backend import compile_graph
from shapescript.timing import compare_speed

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {
    "MiniLM, 16 tokens": (MINILM, lambda: torch.randint(1000, 20000, (1, 16))),
    "MiniLM, 16 texts of 64 tokens": (MINILM, lambda: torch.randint(1000, 20000, (16, 64))),
    "ResNet-50, 1 image": ("microsoft/resnet-50", lambda: torch.randn(1, 3, 224, 224)),
    "ViT, 1 image": ("google/vit-base-patch16-224", lambda: torch.randn(1, 3, 224, 224)),
}


class Encoder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.published = transformers.AutoModel.from_pretrained(name)

    def forward(self, given: torch.Tensor) -> Any:
        return self.published(given).last_hidden_state


def runtimes(model: Encoder, given: torch.Tensor) -> dict[str, Callable[[], Any]]:
    if not all(map(importlib.util.find_spec, ("openvino", "onnxruntime", "onnxscript"))):
        return {}
    import onnxruntime
    import openvino

    options, array = onnxruntime.SessionOptions(), given.numpy()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    hints = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_HYPER_THREADING": True}
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, (given,), path := Path(folder, "model.onnx"), external_data=False, verbose=False)
        compiled = openvino.compile_model(path, "CPU", hints | {"INFERENCE_PRECISION_HINT": "f32"})
        session = onnxruntime.InferenceSession(path, options)
    return {"OpenVINO": lambda: compiled([array])[0], "ONNX Runtime": lambda: session.run(None, {"given": array})[0]}


@torch.no_grad()
def main() -> None:
    for number, (title, (name, make)) in enumerate(CASES.items()):
        torch.compiler.reset()
        model, given = Encoder(name).eval(), make()
        ours = torch.compile(model, backend=compile_graph, fullgraph=True, options={"freeze": True})
        calls, wanted = {"ShapeScript": partial(ours, given), **runtimes(model, given)}, model(given)
        assert all((torch.as_tensor(call()) - wanted).norm() < 1e-4 * wanted.norm() for call in calls.values())
        eager, *times = compare_speed([partial(model, given), *calls.values()], rounds=9)
        if not number:
            print(f"| Model | Time, ms | {' | '.join(calls)} |\n|---|--:|{'--:|' * len(calls)}")
        print(f"| {title} | {times[0] * 1e3:.1f} | {' | '.join(f'{eager / own:.2f}' for own in times)} |", flush=True)


if __name__ == "__main__":
    main()
