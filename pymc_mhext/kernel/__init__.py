"""The accept rule and its compiled loop, which know neither the model nor the proposal."""
