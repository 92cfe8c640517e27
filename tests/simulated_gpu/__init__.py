"""A GPU for the tests: a PTX interpreter, and a runner of device plans on it."""
