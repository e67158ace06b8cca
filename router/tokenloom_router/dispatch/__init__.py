"""What gets sequences to the replicas, and their outputs back. It knows nothing of text or of HTTP.

A sequence is a `Ticket`. The `Queue` admits and orders tickets, and the `Dispatcher` sends them on. The `Fleet` lists
the replicas, the `FleetSupervisor` keeps them connected, and the `Synchronizer` keeps their weights and adapters equal.
"""
