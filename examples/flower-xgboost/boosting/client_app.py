"""Fit one tree to each client's own rows."""

from functools import partial

import xgboost
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from boosting.task import decode_booster, encode_booster, load_client_rows
from fedledger.flower import signing_mod

app = ClientApp(mods=[partial(signing_mod, dataset=load_client_rows)])


@app.train()
def train(message: Message, context: Context) -> Message:
    """Add one tree to the received model, and reply with only that tree."""
    features, labels = load_client_rows(context)
    config = message.content["config"]
    # By default each client estimates its own base score, and the merged model would keep only the first one's.
    parameters = {
        "objective": "binary:logistic",
        "base_score": 0.5,
        "eta": config["learning-rate"],
        "max_depth": config["max-depth"],
    }
    received = decode_booster(message.content["arrays"])
    booster = xgboost.train(parameters, xgboost.DMatrix(features, labels), 1, xgb_model=received)
    new_tree = booster[booster.num_boosted_rounds() - 1 :]
    metrics = MetricRecord({"num-examples": len(labels)})
    return Message(RecordDict({"arrays": encode_booster(new_tree), "metrics": metrics}), reply_to=message)
