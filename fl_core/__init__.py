"""Federated learning on the ledger: client, coordinator, aggregation, screening and audit."""
