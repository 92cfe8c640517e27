"""Types, pytrees, primitives, traces, the program IR and arrays: what every other layer stands on."""
