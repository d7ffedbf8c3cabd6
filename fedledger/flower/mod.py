"""The client side: proves the site's key, verifies each task before the app receives it, and signs the reply."""

import sys
from logging import ERROR, WARNING
from pathlib import Path
from typing import NamedTuple

from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import log
from flwr.common.constant import ErrorCode

from fedledger.flower import wire
from fedledger.flower.compatibility import unwrap_client_app
from fedledger.flower.digests import DatasetGetter, compute_app_digest, compute_node_dataset_digest
from fedledger.flower.replies import encode_config_records
from fedledger.flower.round_config import ClientMessage, check_round_config
from fl_core.client.privacy import record_privacy_cost
from fl_core.client.signer import Client
from fl_core.client.site import Site, store_receipt
from fl_core.client.task_verifier import TaskVerifier
from fl_core.model import tensors
from fl_core.model.codecs import COMPRESSION_CODECS, PLAIN_CODEC
from fl_core.model.tensors import Weights
from ledger.errors import DecodeError, FedLedgerError
from ledger.records.encoding import sha256
from ledger.records.messages import Acknowledgement, ChallengeResponse, Evaluation, EvaluationTask, Task
from ledger.records.metrics import encode_metrics
from ledger.records.signed import parse_signed_message
from ledger.rules.clients import MAX_SAMPLES

SITE_CONFIG_KEY = "fedledger-site"


class _UpdateOptions(NamedTuple):
    codec: str
    dataset: DatasetGetter | None
    app_function: ClientAppCallable


def signing_mod(
    message: Message,
    context: Context,
    call_next: ClientAppCallable,
    *,
    codec: str = PLAIN_CODEC,
    dataset: DatasetGetter | None = None,
) -> Message:
    """Verify the task in `message`, call the app, and sign its reply.

    List it first: `ClientApp(mods=[signing_mod, ...])`. The node's `fedledger-site` setting is its site directory.
    Set the keywords with `functools.partial`. `codec` compresses each update: "int8" or "top-k". `dataset(context)`
    returns the training data, or its path, whose digest each update signs.
    """
    try:
        function = unwrap_client_app(call_next)
        if codec != PLAIN_CODEC and codec not in COMPRESSION_CODECS:
            raise FedLedgerError(
                f"codec must be one of {', '.join([PLAIN_CODEC, *COMPRESSION_CODECS])}, got {codec!r}."
            )
        if _get_message_category(message) == MessageType.QUERY:
            return call_next(message, context)
        request: wire.ChallengeRequest | wire.SiteSync | wire.TaskRequest
        request = wire.unpack_message(message, wire.ChallengeRequest | wire.SiteSync | wire.TaskRequest)
        if isinstance(request, wire.ChallengeRequest):
            return _build_reply(message, _answer_challenge(request, context))
        if isinstance(request, wire.SiteSync):
            _process_delivery(request, context)
            return _build_reply(message, b"")
        return _run_task(request, message, context, call_next, _UpdateOptions(codec, dataset, function))
    except FedLedgerError as error:
        log(ERROR, "fedledger: %s", error)
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, str(error)), reply_to=message)


def _answer_challenge(challenge: wire.ChallengeRequest, context: Context) -> wire.ChallengeReply:
    site = _open_site(context, challenge.simulation)
    request = None
    if challenge.simulation and SITE_CONFIG_KEY not in context.node_config:
        request = site.request(site.directory.name, MAX_SAMPLES)
        site.join(challenge.simulation.welcome)
    response = ChallengeResponse(wire.compute_challenge(challenge.nonce, context.node_id))
    proofs = [wire.KeyProof(client.key.public_key, bytes(client.sign_message(response))) for client in site.clients()]
    return wire.ChallengeReply(
        proofs, sha256(TaskVerifier(site).trusted_coordinator.coordinator), request, reads_round_config=True
    )


def _process_delivery(delivery: wire.SiteSync, context: Context) -> tuple[Site, TaskVerifier]:
    site = _open_site(context, delivery.simulation)
    verifier = TaskVerifier(site)
    with verifier.lock:
        # A receipt may be signed by the previous or the new coordinator, so try before and after the change.
        unverified = [receipt for receipt in delivery.receipts if not _try_store_receipt(receipt, site, verifier)]
        if delivery.history:
            verifier.update_coordinator(delivery.history.records, delivery.history.public_keys)
        stored = [_try_store_receipt(receipt, site, verifier) for receipt in unverified]
        if not all(stored):
            log(WARNING, "fedledger: a receipt is not signed by the coordinator, and was discarded.")
    return site, verifier


def _try_store_receipt(data: bytes, site: Site, verifier: TaskVerifier) -> bool:
    try:
        receipt = parse_signed_message(data, Acknowledgement)
        verifier.check_signer(receipt)
    except FedLedgerError:
        return False
    store_receipt(site, receipt)
    return True


def _run_task(
    request: wire.TaskRequest, message: Message, context: Context, call_next: ClientAppCallable, options: _UpdateOptions
) -> Message:
    site, verifier = _process_delivery(request.delivery, context)
    client = _get_signer(request.key, site)
    # Remove fedledger's record, so the app receives the same content as without the ledger.
    message.content = RecordDict({name: record for name, record in message.content.items() if name != wire.RECORD_KEY})
    base = _extract_model(message.content)
    is_training = _get_message_category(message) == MessageType.TRAIN
    task = (
        parse_signed_message(request.task, Task) if is_training else parse_signed_message(request.task, EvaluationTask)
    )
    if (config := request.config) is None:
        config = wire.encode_task_config(message.metadata.message_type, message.content, request.weighted_by)
    else:
        check_round_config(config, ClientMessage(request.key, message), request.weighted_by)
    with verifier.lock:
        verifier.accept_task(task, tensors.compute_model_digest(base), config)
    if is_training:
        store_receipt(site, parse_signed_message(request.task, Task))
    dataset = compute_node_dataset_digest(options.dataset, context) if is_training else None

    reply = call_next(message, context)
    if reply.has_error():
        # Some of Flower's mods address an error to the reply, and not to the message.
        return Message(reply.error, reply_to=message)
    samples, metrics = wire.flatten_metrics(reply.content, request.weighted_by)
    annotations = encode_config_records(reply.content)
    if is_training:
        weights = _extract_model(reply.content)
        with verifier.lock:
            metrics = record_privacy_cost(site, metrics)
        signed = client.sign(
            request.task,
            base=base,
            weights=weights,
            samples=samples,
            metrics=metrics,
            codec=options.codec,
            validate=not request.variable_shapes,
            dataset=dataset,
            code=compute_app_digest(options.app_function),
            annotations=annotations,
        )
    else:
        evaluation = Evaluation(task.body.round, task.body.base, samples, encode_metrics(metrics, annotations))
        signed = bytes(client.sign_message(evaluation))
    metrics_name = next(iter(reply.content.metric_records))
    arrays_name = next(iter(reply.content.array_records), "")
    return _build_reply(message, wire.TaskReply(signed, metrics_name, arrays_name))


def _open_site(context: Context, simulation: wire.SimulationConfig | None) -> Site:
    if SITE_CONFIG_KEY in context.node_config:
        return Site(str(context.node_config[SITE_CONFIG_KEY]))
    # The node checks this itself: a server must not be able to make a real node write to a path that it chooses.
    if simulation and _is_simulated():
        return Site(Path(simulation.sites) / f"client-{context.node_config['partition-id']}")
    raise FedLedgerError(
        f"This SuperNode has no site directory. Start it with --node-config '{SITE_CONFIG_KEY}=\"DIRECTORY\"', "
        "where DIRECTORY is the --home of `fedledger client request`."
    )


def _is_simulated() -> bool:
    """Return whether this process is a Ray actor, which is where Flower's simulation runs a ClientApp."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())


def _get_signer(key: bytes, site: Site) -> Client:
    for client in site.clients():
        if client.key.digest == key:
            return client
    raise FedLedgerError("The task is for a key that this site does not hold.")


def _extract_model(content: RecordDict) -> Weights:
    if len(content.array_records) != 1:
        raise DecodeError(f"Exactly one ArrayRecord must hold the model, and there are {len(content.array_records)}.")
    return wire.to_weights(next(iter(content.array_records.values())))


def _get_message_category(message: Message) -> str:
    return message.metadata.message_type.partition(".")[0]


def _build_reply(message: Message, value: object) -> Message:
    return Message(RecordDict({wire.RECORD_KEY: wire.pack_message(value)}), reply_to=message)
