"""Train the adapters on each client's own text."""

from functools import partial

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedledger.flower import signing_mod
from lora.task import AdaptedModel
from lora.texts import load_client_reports

app = ClientApp(mods=[partial(signing_mod, dataset=load_client_reports)])


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train the received adapters, and reply with them."""
    config = message.content["config"]
    model = AdaptedModel(config["model"])
    model.set_adapters(message.content["arrays"].to_torch_state_dict())
    reports = load_client_reports(context)
    loss = model.train(reports, config["local-steps"], config["learning-rate"])
    metrics = MetricRecord({"loss": loss, "num-examples": len(reports)})
    return Message(RecordDict({"arrays": ArrayRecord(model.get_adapters()), "metrics": metrics}), reply_to=message)
