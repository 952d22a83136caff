"""A compiled model trains in two processes as it does eagerly in one. `make test-long` runs this."""

import subprocess
import sys

PROGRAM = """
import copy, os, sys, torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from shapescript.importer.backend import compile_graph

rank = int(os.fork() == 0)  # Both processes share what has been imported so far.
torch.set_num_threads(1)
distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 6)

    def forward(self, x):
        return self.layer(x).tanh()


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


graphs = []


def backend(graph, inputs):
    graphs.append(graph)
    return compile_graph(graph, inputs, options={"strict": True})


torch.manual_seed(0)
start, x = Net(), torch.randn(8, 4)
wanted = train(copy.deepcopy(start), x)
for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
    torch._dynamo.reset()
    graphs.clear()
    found = train(torch.compile(wrap(copy.deepcopy(start)), backend=backend), x.chunk(2)[rank])
    torch.testing.assert_close(found, wanted)
    assert any("tanh" in graph.code for graph in graphs)
distributed.destroy_process_group()
sys.exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_training_under_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "store"], check=True, timeout=300, cwd=tmp_path)
