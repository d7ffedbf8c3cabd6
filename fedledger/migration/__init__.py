"""Migration of a federation to another chain, and to the latest contract and policy versions."""
