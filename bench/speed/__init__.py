"""The speed of this machine's default paths, as ratios to the code that people usually write."""
