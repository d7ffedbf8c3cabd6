"""The chaincode plus the baseline's call, which stores one update per transaction under a separate key.

This favours the baseline: no transactions conflict, none carries a coordinator's signature, and no rule runs.
"""

from chaincode.contract import FederationContext, invoke
from chaincode.invocation import Invocation, InvocationResult
from chaincode.shim import serve
from ledger.crypto.signatures import check_entry
from ledger.records.encoding import decode
from ledger.records.parts import BatchEntry


def invoke_with_baseline(invocation: Invocation) -> InvocationResult:
    if invocation.arguments[0] != b"one-update":
        return invoke(invocation)
    _, federation_id, round_number, encoded_entry = invocation.arguments
    context = FederationContext(invocation, federation_id)
    entry = decode(encoded_entry, BatchEntry)
    check_entry(context.state, int(round_number), entry, context.get_witness)
    context.state.write(f"baseline/{entry.update.hex()}", encoded_entry)
    return context.build_result()


if __name__ == "__main__":
    serve(obj=invoke_with_baseline)
