"""The chaincode side of Fabric's peer protocol, and the gRPC service that a peer connects to.

This module is independent of the ledger's rules: `serve` receives the invocation handler as click's context object.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import BinaryIO, TypeAlias

import click
import grpc
from fabric_protos.common import common_pb2
from fabric_protos.msp import identities_pb2
from fabric_protos.peer import chaincode_pb2, chaincode_shim_pb2_grpc, proposal_pb2, proposal_response_pb2
from fabric_protos.peer import chaincode_shim_pb2 as shim

from chaincode.invocation import Invocation, InvocationResult
from ledger.fabric.connection import MESSAGE_SIZE_OPTIONS

Message: TypeAlias = shim.ChaincodeMessage  # noqa: UP040 - also used as a class at run time
InvocationHandler = Callable[[Invocation], InvocationResult]

_MAX_TRANSACTION_THREADS = 32
_log = logging.getLogger(__name__)


class PeerError(Exception):
    """The peer rejected a read or a write, or disconnected."""


class PeerStream:
    """One peer's stream. Transactions run concurrently, each with at most one request in flight."""

    def __init__(self, package_id: str, handler: InvocationHandler) -> None:
        self._handler = handler
        self._outgoing: SimpleQueue[Message | None] = SimpleQueue()
        self._replies: dict[tuple[str, str], SimpleQueue[Message]] = {}
        self._batching = chaincode_pb2.ChaincodeAdditionalParams()
        name = chaincode_pb2.ChaincodeID(name=package_id).SerializeToString()
        self._outgoing.put(Message(type=Message.REGISTER, payload=name))

    def exchange_messages(self, incoming: Iterator[Message]) -> Iterator[Message]:
        """Handle `incoming` in a background thread, and yield the messages for the peer until it disconnects."""
        threading.Thread(target=self._receive_messages, args=(incoming,), daemon=True).start()
        while (message := self._outgoing.get()) is not None:
            yield message

    def _receive_messages(self, incoming: Iterator[Message]) -> None:
        workers = ThreadPoolExecutor(_MAX_TRANSACTION_THREADS)
        try:
            with suppress(grpc.RpcError):  # the peer disconnected; it reconnects after a restart
                for message in incoming:
                    self._dispatch_message(message, workers)
        finally:
            workers.shutdown(wait=False, cancel_futures=True)
            for replies in list(self._replies.values()):
                replies.put(Message(type=Message.ERROR, payload=b"the peer closed the stream"))
            self._outgoing.put(None)

    def _dispatch_message(self, message: Message, workers: ThreadPoolExecutor) -> None:
        key = (message.channel_id, message.txid)
        if message.type in (Message.TRANSACTION, Message.INIT):
            replies = SimpleQueue[Message]()
            self._replies[key] = replies
            workers.submit(self._run_transaction, message, _PeerState(message, self._outgoing, replies, self._batching))
        elif message.type in (Message.RESPONSE, Message.ERROR):
            self._replies.get(key, SimpleQueue()).put(message)
        elif message.type == Message.READY:
            self._batching = chaincode_pb2.ChaincodeAdditionalParams.FromString(message.payload)
        elif message.type == Message.KEEPALIVE:
            self._outgoing.put(message)

    def _run_transaction(self, message: Message, state: _PeerState) -> None:
        reply = Message(txid=message.txid, channel_id=message.channel_id)
        try:
            result = self._handler(_parse_invocation(message, state))
            state.write(result.writes)
            reply.MergeFrom(_build_completed_message(result))
        except Exception as error:  # report every error, so that the peer does not endorse the transaction
            _log.exception("transaction %s failed", message.txid)
            reply.type = Message.ERROR
            reply.payload = repr(error).encode()
        self._replies.pop((message.channel_id, message.txid), None)
        self._outgoing.put(reply)


class _PeerState:
    """One transaction's access to the world state: batched if the peer supports it, otherwise per key."""

    def __init__(
        self,
        transaction: Message,
        outgoing: SimpleQueue[Message | None],
        replies: SimpleQueue[Message],
        batching: chaincode_pb2.ChaincodeAdditionalParams,
    ) -> None:
        self._route = {"txid": transaction.txid, "channel_id": transaction.channel_id}
        self._outgoing = outgoing
        self._replies = replies
        self._batching = batching

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        if self._batching.use_get_multiple_keys:
            size = self._batching.max_size_get_multiple_keys
            values = [
                value
                for offset in range(0, len(keys), size)
                for value in self._read_batch(keys[offset : offset + size])
            ]
        else:
            values = [self._send_request(Message.GET_STATE, shim.GetState(key=key).SerializeToString()) for key in keys]
        return [value or None for value in values]

    def write(self, writes: Mapping[str, bytes]) -> None:
        pairs = [{"key": key, "value": value} for key, value in writes.items()]
        if self._batching.use_write_batch:
            size = self._batching.max_size_write_batch
            for offset in range(0, len(pairs), size):
                records = [
                    shim.WriteRecord(type=shim.WriteRecord.PUT_STATE, **key_value)
                    for key_value in pairs[offset : offset + size]
                ]
                self._send_request(Message.WRITE_BATCH_STATE, shim.WriteBatchState(rec=records).SerializeToString())
        else:
            for key_value in pairs:
                self._send_request(Message.PUT_STATE, shim.PutState(**key_value).SerializeToString())

    def _read_batch(self, keys: Sequence[str]) -> Sequence[bytes]:
        response = self._send_request(Message.GET_STATE_MULTIPLE, shim.GetStateMultiple(keys=keys).SerializeToString())
        return list(shim.GetStateMultipleResult.FromString(response).values)

    def _send_request(self, message_type: int, payload: bytes) -> bytes:
        self._outgoing.put(Message(type=message_type, payload=payload, **self._route))
        reply = self._replies.get()
        if reply.type != Message.RESPONSE:
            raise PeerError(reply.payload.decode(errors="replace"))
        return bytes(reply.payload)


def _parse_invocation(message: Message, state: _PeerState) -> Invocation:
    proposal = proposal_pb2.Proposal.FromString(message.proposal.proposal_bytes)
    header = common_pb2.Header.FromString(proposal.header)
    creator = common_pb2.SignatureHeader.FromString(header.signature_header).creator
    extension = common_pb2.ChannelHeader.FromString(header.channel_header).extension
    return Invocation(
        channel=message.channel_id,
        chaincode=proposal_pb2.ChaincodeHeaderExtension.FromString(extension).chaincode_id.name,
        msp_id=identities_pb2.SerializedIdentity.FromString(creator).mspid,
        arguments=list(chaincode_pb2.ChaincodeInput.FromString(message.payload).args),
        transient=dict(proposal_pb2.ChaincodeProposalPayload.FromString(proposal.payload).TransientMap),
        read=state.read,
    )


def _build_completed_message(result: InvocationResult) -> Message:
    response = proposal_response_pb2.Response(status=result.status, message=result.message, payload=result.answer)
    event = {"event_name": result.event[0], "payload": result.event[1]} if result.event else None
    return Message(type=Message.COMPLETED, payload=response.SerializeToString(), chaincode_event=event)


_PEM_FILE = click.File("rb")
_MAX_PEERS = 16
_SERVER_OPTIONS = [
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.so_reuseport", 0),
    # A peer pings its idle stream every minute. By default, gRPC closes the connection at that rate.
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_permit_without_calls", 1),
]


class _Servicer:
    def __init__(self, package_id: str, handler: InvocationHandler) -> None:
        self._package_id = package_id
        self._handler = handler

    def Connect(self, incoming: Iterator[Message], _: grpc.ServicerContext) -> Iterator[Message]:
        return PeerStream(self._package_id, self._handler).exchange_messages(incoming)


@click.command()
@click.option("--package-id", required=True, envvar="CHAINCODE_ID", help="As `fedledger fabric package` prints it.")
@click.option("--listen", default="127.0.0.1:9999", envvar="CHAINCODE_SERVER_ADDRESS", show_default=True)
@click.option("--tls", type=(_PEM_FILE, _PEM_FILE), metavar="CERT KEY", help="The service's TLS certificate and key.")
@click.option("--client-ca", type=_PEM_FILE, help="Accept only peers whose TLS certificate this authority issued.")
@click.option("--no-tls", is_flag=True, help="Serve without TLS, if the connection is otherwise secured.")
@click.pass_obj
def serve(
    handler: InvocationHandler,
    package_id: str,
    listen: str,
    tls: tuple[BinaryIO, BinaryIO] | None,
    client_ca: BinaryIO | None,
    no_tls: bool,
) -> None:
    """Serve fedledger's chaincode to a Fabric peer."""
    if bool(tls) == no_tls or (client_ca and no_tls):
        raise click.UsageError("Pass either --tls CERT KEY, optionally with --client-ca, or --no-tls.")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    server = grpc.server(ThreadPoolExecutor(_MAX_PEERS), options=_SERVER_OPTIONS)
    chaincode_shim_pb2_grpc.add_ChaincodeServicer_to_server(_Servicer(package_id, handler), server)
    try:
        if tls:
            ca_certificate = client_ca.read() if client_ca else None
            key_and_certificate = (tls[1].read(), tls[0].read())
            server.add_secure_port(
                listen, grpc.ssl_server_credentials([key_and_certificate], ca_certificate, bool(client_ca))
            )
        else:
            server.add_insecure_port(listen)
    except RuntimeError as error:
        raise click.UsageError(f"Cannot listen on {listen}. Check the address, the certificate and the key.") from error
    server.start()
    logging.info("serving %s on %s", package_id, listen)
    server.wait_for_termination()
