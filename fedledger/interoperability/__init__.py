"""Standard formats that other tools verify. docs/interoperability.md describes them."""
