"""The router: it speaks HTTP to clients, and gRPC to the shard groups. Each layer imports only those below it.

main.py, app.py    the process, and the list of routes
metrics/           logs, metrics and traces
dialects/          a translator for each API
http/              connections, keys, bodies, endpoints and replies
serving/           the server, a served model, a request's life, administration
prompts/           chat templates, media, validation, reply parsing
dispatch/          the queue, load balancing, failover, the replicas (it and prompts/ know nothing of each other)
request.py         the request that every dialect parses into
"""
