"""The optimal-transport enhancer, `degrade`, `enhance` and their assessment."""
