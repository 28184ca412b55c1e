"""Each sandbox's limits on the gateway's bandwidth, CPU time and memory."""
