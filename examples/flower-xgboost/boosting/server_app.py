"""Merge the clients' trees, and evaluate each model on the server's test set."""

import xgboost
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedXgbBagging

from boosting.task import decode_booster, encode_booster, load_server_rows
from fedledger.flower import Audited

app = ServerApp()


def evaluate(_: int, arrays: ArrayRecord) -> MetricRecord | None:
    """Return the global model's accuracy and number of trees, or None if it has no tree yet."""
    booster = decode_booster(arrays)
    if booster is None:
        return None
    features, labels = load_server_rows()
    predictions = booster.predict(xgboost.DMatrix(features)) > 0.5
    return MetricRecord({"accuracy": float((predictions == labels).mean()), "trees": booster.num_boosted_rounds()})


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train for the configured number of rounds."""
    settings = context.run_config
    strategy = Audited(FedXgbBagging(fraction_evaluate=0), home=settings["home"])
    strategy.start(
        grid=grid,
        initial_arrays=encode_booster(None),
        num_rounds=settings["rounds"],
        train_config=ConfigRecord({key: settings[key] for key in ("learning-rate", "max-depth")}),
        evaluate_fn=evaluate,
    )
