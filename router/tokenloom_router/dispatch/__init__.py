"""What gets sequences to the replicas: admission and order, load balancing, failover, and the connections."""
