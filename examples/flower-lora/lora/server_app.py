"""Average the clients' adapters, and screen them by their loss on the server's own text."""

from functools import partial

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedledger.flower import Audited, Validation
from lora.task import AdaptedModel
from lora.texts import load_server_reports

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train for the configured number of rounds."""
    settings = context.run_config
    torch.manual_seed(0)
    model = AdaptedModel(settings["model"])
    compute_loss = partial(model.evaluate, texts=load_server_reports())
    strategy = Audited(FedAvg(fraction_evaluate=0), home=settings["home"], validation=Validation(loss=compute_loss))
    strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(model.get_adapters()),
        num_rounds=settings["rounds"],
        # The config is signed and stored with each round, so the history names the frozen model.
        train_config=ConfigRecord({key: settings[key] for key in ("model", "local-steps", "learning-rate")}),
        evaluate_fn=lambda _, arrays: MetricRecord({"loss": compute_loss(arrays.to_torch_state_dict())}),
    )
