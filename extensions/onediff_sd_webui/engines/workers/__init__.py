"""Other processes, in which a compiler can crash without taking the host along. Nothing here imports torch."""
