"""Reading weights from model files and checkpoints."""
