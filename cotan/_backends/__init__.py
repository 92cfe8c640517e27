"""Back ends: from a plan to machine code, and what that code needs in order to run."""
