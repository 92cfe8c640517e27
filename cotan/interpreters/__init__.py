"""The generic halves of the transformations, and the tables that hold each primitive's rules."""
