"""Event definitions: frozen structs, their JSON codec and their NATS subjects. This package performs no I/O.

A field declared with `field(name=...)` is stored under that name, which is part of the event format.
"""
