"""Continuity after a loss: backups, repair and relocation of the evidence, and takeover of the chain."""
