"""The model process: weights, cache, kernels, sampling and the gRPC service."""
