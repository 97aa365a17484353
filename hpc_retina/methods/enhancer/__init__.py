"""The optimal-transport enhancer."""
