"""The world state and the transactions of the Fabric chaincode, and a home with the same history and its keys."""

from pathlib import Path

import msgspec

from fedledger import Federation
from ledger.fabric.chain import FabricChain
from ledger.records.signed import Record
from tests.compat.chaincode_host import ChaincodeHost, read_history
from tests.compat.generate.anvil import build_small_home


def generate_fixture():
    expected = build_small_home()
    host = ChaincodeHost()
    with Federation.open("home") as federation:
        get_blob = federation.ledger.evidence.get
        genesis, *records = (Record.parse(entry.record) for entry in read_history(federation))
        chain = FabricChain.create(host, genesis, get_blob)
        for record in records:
            chain.append(record, get_blob)
        chain.bind_msp(federation.actor.get_signing_key())
    msp_bindings = chain.get_msp_bindings()
    Path("world-state.msgpack").write_bytes(msgspec.msgpack.encode(host.world_state))
    Path("transactions.msgpack").write_bytes(msgspec.msgpack.encode(host.transactions))
    return expected | {"identity": chain.identity.hex(), "ties": msp_bindings}
