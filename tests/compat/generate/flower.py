"""One encoded message of each kind that the Flower strategy and mod exchange, with every field set."""

from fedledger import Welcome
from fedledger.flower import wire
from tests.compat.flower_messages import compute_signed_inputs


def describe_message(message):
    [(key, array)] = wire.pack_message(message).items()
    return {"record": key, "stype": array.stype, "data": array.data.hex()}


def generate_fixture():
    simulation = wire.SimulationConfig(
        "sites", Welcome(1, b"genesis", (b"founder",), (b"client",), "chain", "evidence")
    )
    delivery = wire.SiteSync(
        receipts=[b"receipt"], history=wire.CoordinatorHistory([b"record"], [b"key"]), simulation=simulation
    )
    messages = [
        wire.ChallengeRequest(b"nonce", simulation),
        delivery,
        wire.TaskRequest(b"task", b"key", "num-examples", delivery),
        wire.TaskReply(b"signed", "metrics"),
        wire.ChallengeReply([wire.KeyProof(b"key", b"answer")], b"coordinator", b"request"),
    ]
    return {
        "messages": {message.__struct_config__.tag: describe_message(message) for message in messages},
        "signed_inputs": compute_signed_inputs(),
    }
