"""Real PyTorch modules, trained through a federation and loaded again."""

import io

import numpy as np
import pytest

from fedledger import FedLedgerError, Policy, to_state_dict
from fl_core.model.tensors import to_weights
from tests.support.models import create_federation, list_changed_names, run_training_round

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.slow


class CausalModel(nn.Module):
    """Attention with a -inf mask, a complex filter, a float8 table and extra state."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)
        self.filter = nn.Parameter(torch.ones(5, dtype=torch.complex64))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(16))
        self.register_buffer("table", torch.linspace(-1, 1, 8).to(torch.float8_e4m3fn))
        self.state = {"activation": "gelu", "steps": 0}

    def forward(self, rows):
        self.state["steps"] += 1
        rows = torch.fft.irfft(torch.fft.rfft(rows + self.table.float()) * self.filter)
        return self.attention(rows, rows, rows, attn_mask=self.mask)[0]

    def get_extra_state(self):
        return dict(self.state)

    def set_extra_state(self, state):
        self.state = state


def train_module(module, index):
    rows = torch.randn(16, 8, generator=torch.Generator().manual_seed(index))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (module(rows) - 1).square().mean().backward()
        optimizer.step()
    return module.state_dict()


def load_module(build, weights):
    module = build()
    module.load_state_dict(to_state_dict(weights))
    return module


def run_rounds(home, build, policy=None, train=train_module):
    """Return the initial weights, and the weights after two audited rounds."""
    torch.manual_seed(0)
    with create_federation(home, build().state_dict(), policy) as federation:
        for _ in range(2):
            run_training_round(federation, lambda weights, index: train(load_module(build, weights), index))
        assert federation.verify(strict=True).ok
        return federation.model_at(0), federation.model


@pytest.mark.parametrize("policy", [Policy(), Policy(rule="median", optimiser="adam", server_learning_rate=0.01)])
def test_causal_model_keeps_buffers_and_extra_state(tmp_path, policy):
    initial, trained = run_rounds(tmp_path, CausalModel, policy)
    changed = list_changed_names(initial, trained)
    assert "filter" in changed
    assert not {"mask", "table"} & set(changed)
    assert load_module(CausalModel, trained).state == {"activation": "gelu", "steps": 6}


@pytest.mark.filterwarnings("ignore")
def test_quantization_observers_become_finite(tmp_path):
    quantization = pytest.importorskip("torch.ao.quantization")

    def build():
        return nn.Sequential(nn.Linear(8, 8), quantization.FakeQuantize())

    initial, trained = run_rounds(tmp_path, build, Policy(optimiser="adam"))
    assert initial["1.activation_post_process.min_val"] == np.inf
    assert -5 < trained["1.activation_post_process.min_val"] < 0 < trained["1.activation_post_process.max_val"] < 5
    assert trained["1.scale"] > 0


def test_fedbn_clients_keep_batch_norm_local(tmp_path):
    def train(module, index):
        return {name: tensor for name, tensor in train_module(module, index).items() if not name.startswith("1.")}

    initial, trained = run_rounds(
        tmp_path, lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8, bias=False)), train=train
    )
    assert {name[0] for name in list_changed_names(initial, trained)} == {"0", "2"}


@pytest.mark.filterwarnings("ignore")
def test_wrapped_modules_are_accepted(tmp_path):
    def train(module, index):
        train_module(module, index)
        return [nn.DataParallel(module), torch.compile(module, backend="eager"), module][index].double().state_dict()

    initial, trained = run_rounds(tmp_path, lambda: nn.Linear(8, 8), train=train)
    assert list_changed_names(initial, trained) == ["weight", "bias"]


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "complex128", "bool", "uint8", "int64"],
)
def test_state_dict_round_trip(dtype, shape):
    tensor = torch.full(shape, 2.0).to(getattr(torch, dtype))
    restored = to_state_dict(to_weights({"tensor": tensor}))["tensor"]
    assert (restored.dtype, restored.shape, restored.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())


def test_extra_state_round_trip():
    state = {"sizes": (1, 2.5, [True, None]), 3: b"\xff", "name": "é", "empty": {}}
    entries = {"a._extra_state": state, "b._extra_state": None, "c._extra_state": [torch.ones(2), io.BytesIO(b"x")]}
    restored = to_state_dict(to_weights(entries))
    assert list(restored) == list(entries)
    assert (restored["a._extra_state"], restored["b._extra_state"]) == (state, None)
    tensor, stream = restored["c._extra_state"]
    assert (tensor.tolist(), stream.read()) == ([1, 1], b"x")
    with pytest.raises(FedLedgerError, match="'_extra_state' contains a set"):
        to_weights({"_extra_state": {1}})
