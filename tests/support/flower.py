"""A Flower grid within the test's process. Real ClientApps answer, and every message is serialised on the way."""

import itertools
import time
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.corestate.utils import validate_message_metadata
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.task_identity import TaskIdentity

from fedledger import Site
from fedledger.flower import signing_mod
from fedledger.flower.wire import to_arrays, to_weights


def build_initial_arrays():
    rng = np.random.default_rng(0)
    return to_arrays({"z.weight": rng.normal(size=(40, 5)).astype("f4"), "a.bias": np.zeros(5, "f4")})


def build_client_app(mods=(signing_mod,), received_messages=None):
    """Return an app that moves the model towards a per-client target, and appends its input to `received_messages`."""
    app = ClientApp(mods=list(mods))
    received_messages = [] if received_messages is None else received_messages

    @app.train()
    def train(message, context):
        received_messages.append(message)
        partition_id = context.node_config["partition-id"]
        base = to_weights(message.content["arrays"])
        rng = np.random.default_rng(partition_id)
        trained = {k: Array(v + (1 + rng.normal(size=v.shape).astype("f4") - v) / 4) for k, v in base.items()}
        metrics = MetricRecord(
            {"num-examples": 10 + partition_id, "loss": partition_id / 4, "recall": [0.5, partition_id / 8]}
        )
        return Message(RecordDict({"arrays": ArrayRecord(trained), "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        received_messages.append(message)
        metrics = MetricRecord({"num-examples": 10, "accuracy": context.node_config["partition-id"] / 4})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def create_site(federation, directory, enroll=True):
    """Return a site in `directory` that has joined `federation`. If `enroll`, its client is enrolled too."""
    site = Site(directory)
    request = site.request(directory.name)
    if enroll:
        federation.registry.enroll_requests([request])
    site.join(federation.registry.welcome())
    return site


def serialize_message(message):
    """Return the object id and the deflated objects of `message`, as the SuperLink stores them."""
    objects = {object_id: part.deflate() for object_id, part in get_all_nested_objects(message).items()}
    return message.object_id, objects


def deserialize_message(message_id, objects):
    message = inflate_object_from_contents(message_id, dict(objects))  # it empties the dict that it is given
    set_message_id(message, message_id)
    return message


def set_message_id(message, message_id):
    """The id has no setter. Flower's grids assign it in the same way."""
    message.metadata.__dict__["_message_id"] = message_id


@dataclass
class LocalNode:
    """`app` is any function of a message and a context. If it returns None, the node sends no reply.

    A node that is not `polling` is listed as connected, and leaves its messages at the SuperLink.
    """

    app: object
    config: dict
    state: RecordDict = field(default_factory=RecordDict)
    polling: bool = True


class LocalGrid(Grid):
    """Behaves as Flower 1.47's HttpGrid and SuperLink do together.

    - `push_messages` sets the id of each message, and returns "" for one whose expiry is not a valid date.
    - An expired message, or one to a disconnected node, gets no reply. A late reply to a delivered one is accepted.
    - `pull_messages` confirms each reply before it decodes it, so a decoding error loses the replies before it.

    Expiry follows `clock`, which has the `monotonic` and `sleep` of the `time` module.
    """

    run = None

    def __init__(self, clock=time):
        TaskIdentity.run_id = 1
        TaskIdentity.task_id = 1
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        self.nodes = {}
        self.sent = []
        self.replied = []
        self._clock = clock
        self._node_ids = itertools.count(100)
        self._queue = []
        self._replies = {}

    def connect(self, app, config):
        node_id = next(self._node_ids)
        self.nodes[node_id] = LocalNode(app, config)
        return node_id

    def set_run(self, run):
        self.run = run

    def create_message(self, content, message_type, dst_node_id, group_id, ttl=None):
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        message_ids = [self._store_message(message) for message in messages]
        self._deliver_messages()
        return message_ids

    def pull_messages(self, reply_to_message_ids=None):
        self._deliver_messages()
        requested = list(self._replies if reply_to_message_ids is None else reply_to_message_ids)
        return [deserialize_message(*self._replies.pop(id_)) for id_ in requested if id_ in self._replies]

    def send_and_receive(self, messages, *, timeout=None):
        """Nodes reply synchronously, so one pull returns every reply."""
        return self.pull_messages(self.push_messages(messages))

    def count_models_sent_to(self, node):
        return sum("arrays" in message.content for message in self.sent if message.metadata.dst_node_id == node)

    def _store_message(self, message):
        set_message_id(message, message.object_id)
        if validate_message_metadata(message.metadata):
            return ""
        serialised = serialize_message(message)
        self.sent.append(deserialize_message(*serialised))
        self._queue.append((self._clock.monotonic() + message.metadata.ttl, deserialize_message(*serialised)))
        return message.metadata.message_id

    def _deliver_messages(self):
        queue = self._queue
        self._queue = []
        for expiry, message in queue:
            node = self.nodes.get(message.metadata.dst_node_id)
            if expiry <= self._clock.monotonic():
                continue
            if node and node.polling:
                self._run_app(node, message)
            else:
                self._queue.append((expiry, message))

    def _run_app(self, node, message):
        try:
            reply = node.app(message, Context(1, message.metadata.dst_node_id, node.config, node.state, {}))
        except Exception as error:
            reply = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error)), reply_to=message)
        if reply is not None:
            self._replies[message.metadata.message_id] = serialize_message(reply)
            self.replied.append(reply)
