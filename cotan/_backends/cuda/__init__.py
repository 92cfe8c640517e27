"""The back end for NVIDIA GPUs: schedules, PTX, and the runtime that launches them."""
