"""Data loading: file readers, validation against a model, and input format selection."""
