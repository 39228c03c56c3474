"""The machine: its devices, processes and memory, and the levers that make work on it quick."""
