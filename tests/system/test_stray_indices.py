"""An index that only the training step can check is refused on the device, and its value stays there."""

import torch
from torch import nn

from fedwatt_export import export
from tests.support.blocks import Fn
from tests.support.waiting import until


def test_a_stray_index_is_explained_only_on_the_device(fleet):
    model = Fn(lambda x, table: table(x[:, 0].long()) * x[:, 1:], nn.Embedding(5, 3))
    x, y = torch.randint(5, (32, 2)).float(), torch.randint(3, (32,))
    fleet.bundle = export(model, (x, y), fleet.folder / "bundle").bundle.folder
    x[7, 0] = -4711
    fleet.data("a", x, y)
    fleet.task(server={"concurrency": 1}, eval_data=None)
    coordinator, agent = fleet.serve(), fleet.agent("a")
    agent.ends(1)
    assert "a.npz does not fit the model: layer 'inner.0' (Embedding) got an index outside 0 to 4" in agent.output
    coordinator.says("its data does not fit the model")
    [session] = until(lambda: [row for row in fleet.sessions("a") if not row["imputed"]])
    assert session["outcome"] == "failed"
    assert session["detail"] == "its data does not fit the model; the agent's output says why"
