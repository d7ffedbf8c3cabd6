"""The backdoor scan: find the clients whose updates respond to an input pattern that other updates do not.

A layer's weight delta is a sum of outer products of output gradients and inputs, so its rows lie in the span of the
client's inputs. A trigger adds a direction to that span. docs/forensics.md describes the method.
"""
