"""The only package that imports nats-py: the event log, work queues, blob store and embedded server."""
