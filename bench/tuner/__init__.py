"""The one tuner. It knows settings and scores, and nothing of training or files."""
