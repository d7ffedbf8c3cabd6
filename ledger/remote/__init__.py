"""The client side of a member's service: a chain and an evidence store over HTTP. Responses are untrusted input."""
