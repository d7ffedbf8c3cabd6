"""Runs the Fabric chaincode in process, over a dictionary as its world state."""

from types import SimpleNamespace

from chaincode.contract import invoke
from chaincode.invocation import Invocation


class ChaincodeHost:
    """A fake gateway for `FabricChain` that records each transaction."""

    def __init__(self, world_state=None, msp_id="Org1MSP"):
        self.world_state = dict(world_state or {})
        self.transactions = []
        self.profile = SimpleNamespace(msp_id=msp_id, members={"south": "Org2MSP"})

    def submit(self, arguments, transient=None):
        def read_values(keys):
            return [self.world_state.get(key) for key in keys]

        result = invoke(
            Invocation("channel", "fedledger", self.profile.msp_id, arguments, transient or {}, read_values)
        )
        assert result.status == 200, result.message
        self.world_state.update(result.writes)
        self.transactions.append(
            {
                "arguments": list(arguments),
                "transient": transient,
                "answer": result.answer,
                "writes": dict(result.writes),
                "event": result.event and list(result.event),
            }
        )
        return result.answer

    evaluate = submit


def read_history(federation):
    """Return each record of the federation's chain, with its decisions."""
    return [entry for page in federation.ledger.chain.read("") for entry in page.records]
