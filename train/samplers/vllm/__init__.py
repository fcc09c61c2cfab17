"""The vLLM sampler: a client of HTTP servers, which never needs vLLM itself except to send weights by NCCL."""
