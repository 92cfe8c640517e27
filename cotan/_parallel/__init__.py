"""One program on many devices: distributed arrays, the partitioner, and the transports for its collectives."""
