"""Governance operations: proposals and votes, enrollment, joining, key changes and pruning."""
