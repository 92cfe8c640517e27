"""Batching: run a function written for one example on many at once."""

from cotan.interpreters.batching._elements import *
from cotan.interpreters.batching._trace import *
