"""Run the rounds, and evaluate each model on the server's validation set."""

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from digits.task import build_network, compute_metrics, load_model, load_server_rows
from fedledger.flower import Audited, Validation

app = ServerApp()
images, labels = load_server_rows()


def evaluate(_: int, arrays: ArrayRecord) -> MetricRecord:
    """Return the global model's metrics on the validation set."""
    return MetricRecord(compute_metrics(load_model(arrays.to_torch_state_dict()), images, labels))


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train for the configured number of rounds."""
    settings = context.run_config
    torch.manual_seed(0)
    strategy = Audited(FedAvg(), settings["home"], validation=Validation(lambda w: load_model(w)(images), labels))
    strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(build_network().state_dict()),
        num_rounds=settings["rounds"],
        train_config=ConfigRecord(
            {key: settings[key] for key in ("rounds", "local-epochs", "learning-rate", "epsilon")}
        ),
        evaluate_fn=evaluate,
    )
