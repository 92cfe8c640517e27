"""From a jaxpr to a plan of scheduled kernels and buffers, with nothing particular to one kind of processor."""
