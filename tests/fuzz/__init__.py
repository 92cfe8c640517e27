"""The fuzzer behind `make fuzz`.

`cases` draws a program from `operations` and `probes`, and `checking` compares compiled code with the oracles.
`campaign` runs cases in worker processes and shrinks one that fails, which `transcript` writes out as a test.
"""
